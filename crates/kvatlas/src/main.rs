//! The command.

fn main() -> std::process::ExitCode {
    kvatlas::main(std::env::args_os().collect())
}
