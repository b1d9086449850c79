//! A chat template, rendered as `transformers` renders it.

use std::sync::OnceLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde_json::{Value, json};

use crate::{content_format, python_json, python_numbers};

const NAME: &str = "chat template";
/// Instructions for one render: a few seconds' worth.
const FUEL: u64 = 100_000_000;

pub(crate) struct Template {
    environment: Environment<'static>,
    pub(crate) takes_parts: bool,
    pub(crate) knows_developers: bool,
    /// Kimi's tokenizer writes its tools for it in Python.
    pub(crate) takes_written_tools: bool,
    takes_late_system: OnceLock<bool>,
}

impl Template {
    pub(crate) fn new(source: &str) -> Result<Self, Error> {
        let source = without_generation_blocks(source).replace("\r\n", "\n");
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        let tree = minijinja::machinery::parse(&source, NAME, syntax.clone())?;
        let takes_parts = content_format::takes_parts(&serde_json::to_value(tree).unwrap_or_default());
        let knows_developers = source.contains("\"developer\"") || source.contains("'developer'");
        let takes_written_tools = source.contains("tools_ts_str");

        let mut environment = Environment::new();
        environment.set_syntax(syntax);
        environment.set_debug(false);
        environment.set_fuel(Some(FUEL));
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", python_json::tojson);
        environment.add_filter("string", python_json::string);
        environment.set_formatter(|out, _, value| match value.as_str() {
            Some(text) => Ok(out.write_str(text)?),
            None => Ok(out.write_str(&python_json::string(value))?),
        });
        environment
            .add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", |text: String| Err::<(), _>(refusal(text)));
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(refusal)
        });
        environment.add_template_owned(NAME, source)?;
        Ok(Self {
            environment,
            takes_parts,
            knows_developers,
            takes_written_tools,
            takes_late_system: OnceLock::new(),
        })
    }

    /// Whether a system message may follow others. Engines find that out by trying, too.
    pub(crate) fn takes_late_system(&self) -> bool {
        *self.takes_late_system.get_or_init(|| {
            let messages =
                ["system", "user", "system", "user"].map(|role| json!({"role": role, "content": "t"}));
            self.render(&json!({"messages": messages})).is_ok()
        })
    }

    pub(crate) fn render(&self, variables: &Value) -> Result<String, Error> {
        self.environment.get_template(NAME)?.render(python_numbers::for_template(variables))
    }
}

fn refusal(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// They only mark a reply's tokens for training. A `with` block scopes and trims as they do.
fn without_generation_blocks(source: &str) -> String {
    let statements = source.split("{%").map(|rest| {
        let (inside, _) = rest.split_once("%}").unwrap_or_default();
        match inside.trim_matches(['-', '+']).trim() {
            "generation" | "endgeneration" => rest.replacen("generation", "with", 1),
            _ => rest.to_owned(),
        }
    });
    statements.collect::<Vec<_>>().join("{%")
}
