//! The real host path and real NVRTC, with `stand_in_driver.cpp` in place of a card.
//! With `REAL_GPU` set, the machine's own driver runs the comparison.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use kvatlas_hash::{Backend, BackendChoice, GpuError, compile_kernel};

use crate::{random_batch, results, vectors};

const NVRTC: &str = "nvidia-cuda-nvrtc-cu12==12.0.140";

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {text}");
    text
}

static NVRTC_FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(NVRTC);
    let libraries = folder.join("nvidia/cuda_nvrtc/lib");
    if !libraries.exists() {
        run(Command::new("python3")
            .args(["-m", "pip", "install", "--only-binary=:all:", NVRTC, "--target"])
            .arg(&folder));
    }
    libraries
});

static DRIVER_FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in-driver");
    std::fs::create_dir_all(&folder).unwrap();
    let flags = "-std=c++17 -O2 -shared -fPIC -Wall -Wextra -Werror -Wno-unknown-pragmas -fsanitize=bounds,shift \
                 -fsanitize-undefined-trap-on-error tests/hash/stand_in_driver.cpp -o";
    run(Command::new("c++").args(flags.split_whitespace()).arg(folder.join("libcuda.so")));
    folder
});

/// The loader reads its search path when a process starts, so the test runs again in a new one.
fn with_libraries(folders: impl FnOnce() -> Vec<&'static PathBuf>, fault: &str, test: impl FnOnce()) {
    if std::env::var_os("LIBRARIES_IN_PLACE").is_some() {
        return test();
    }
    let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let path = std::env::join_paths(folders().into_iter().cloned().chain(std::env::split_paths(&inherited)));
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap()]).env("LD_LIBRARY_PATH", path.unwrap());
    assert!(run(again.env("LIBRARIES_IN_PLACE", "1").env("STAND_IN_FAULT", fault)).contains("1 passed"));
}

fn stand_in() -> Vec<&'static PathBuf> {
    vec![&DRIVER_FOLDER, &NVRTC_FOLDER]
}

fn assert_agrees_with_the_cpu(backend: &mut Backend, seed: u64, chains: usize, most_blocks: usize) {
    let mut batch = random_batch(seed, chains, most_blocks);
    let mut on_cpu = batch.clone();
    on_cpu.hash_on_cpu();
    backend.hash(&mut batch);
    assert!(results(&batch) == results(&on_cpu), "seed {seed}");
}

#[test]
fn a_card_gets_a_cubin_unless_it_is_newer_than_nvrtc() {
    let test = || {
        for (capability, architecture) in [((8, 0), 80), ((8, 9), 89), ((9, 0), 90), ((9, 5), 90)] {
            let cubin = compile_kernel(capability).unwrap();
            // The low byte of the ELF header's flags is the architecture.
            assert_eq!((&cubin[..4], cubin[48]), (&b"\x7fELF"[..], architecture));
        }
        let ptx = String::from_utf8(compile_kernel((12, 0)).unwrap()).unwrap();
        assert!(ptx.contains(".target sm_90") && ptx.contains(".entry hash_chains(") && ptx.ends_with('\0'));
        assert!(compile_kernel((2, 0)).unwrap_err().to_string().contains("capability 2.0"));
    };
    with_libraries(|| vec![&NVRTC_FOLDER], "", test);
}

#[test]
fn the_kernel_gives_every_vector_and_agrees_with_the_cpu() {
    let libraries = || if std::env::var_os("REAL_GPU").is_some() { vec![&*NVRTC_FOLDER] } else { stand_in() };
    with_libraries(libraries, "", || {
        let mut backend = Backend::new(BackendChoice::Gpu).unwrap();
        vectors::check_with(|batch| backend.hash(batch));
        for (seed, chains) in (0..).zip([0, 1, 31, 32, 33, 3000, 5, 700]) {
            assert_agrees_with_the_cpu(&mut backend, seed, chains, 12);
        }
        assert_eq!((backend.cpu_blocks, backend.device_errors), (0, 0));
    });
}

#[test]
fn auto_sends_only_large_batches_to_the_gpu() {
    with_libraries(stand_in, "", || {
        let mut backend = Backend::new(BackendChoice::Auto).unwrap();
        for (chains, most_blocks, is_large) in
            [(10, 10, false), (1500, 30, true), (1500, 3, false), (40, 1000, false)]
        {
            let before = backend.gpu_blocks;
            assert_agrees_with_the_cpu(&mut backend, 1, chains, most_blocks);
            assert_eq!(backend.gpu_blocks > before, is_large);
        }
    });
}

#[test]
fn without_a_device_auto_uses_the_cpu_and_gpu_is_refused() {
    with_libraries(stand_in, "no device", || {
        let refusal = Backend::new(BackendChoice::Gpu).err().unwrap();
        assert!(
            matches!(refusal, GpuError::Driver(_)) && refusal.to_string().contains("NO_DEVICE"),
            "{refusal}"
        );
        let mut backend = Backend::new(BackendChoice::Auto).unwrap();
        assert_agrees_with_the_cpu(&mut backend, 1, 1500, 30);
        assert_eq!((backend.gpu_blocks, backend.device_errors), (0, 0));
    });
}

#[test]
fn a_device_error_falls_back_and_is_counted() {
    with_libraries(stand_in, "second launch", || {
        let mut backend = Backend::new(BackendChoice::Gpu).unwrap();
        (0..3).for_each(|seed| assert_agrees_with_the_cpu(&mut backend, seed, 20, 10));
        assert!(backend.gpu_blocks > 0 && backend.cpu_blocks > 0 && backend.device_errors == 1);
    });
}
