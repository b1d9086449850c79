//! Functions as harmony declares them, which is much like TypeScript.

use std::collections::HashSet;

use serde_json::Value;

use crate::python_numbers;

pub(super) fn section(functions: &[Value]) -> String {
    let mut out = Writer(String::from("# Tools\n\n## functions\n\nnamespace functions {\n\n"));
    for function in functions {
        function["description"].as_str().unwrap_or_default().lines().for_each(|line| out.comment("", line));
        out.add(&["type ", function["name"].as_str().unwrap_or_default(), " = ("]);
        if !function["parameters"].is_null() {
            out.add(&["_: "]);
            out.kind(&function["parameters"], "");
        }
        out.add(&[") => any;\n\n"]);
    }
    out.0 + "} // namespace functions"
}

fn list<'a>(schema: &'a Value, key: &str) -> &'a [Value] {
    schema[key].as_array().map_or(&[], Vec::as_slice)
}

fn texts<'a>(schema: &'a Value, key: &str) -> impl Iterator<Item = &'a str> {
    list(schema, key).iter().filter_map(Value::as_str)
}

/// `quotes_choice` is for a default that is one of an `enum`.
fn default_note(schema: &Value, quotes_choice: bool) -> Option<String> {
    Some(match schema.get("default")? {
        Value::String(text) if list(schema, "enum").is_empty() => format!("default: \"{text}\""),
        Value::String(text) if !quotes_choice => format!("default: {text}"),
        value => format!("default: {}", python_numbers::print(value)),
    })
}

struct Writer(String);

impl Writer {
    fn add(&mut self, pieces: &[&str]) {
        self.0.extend(pieces.iter().copied());
    }

    fn comment(&mut self, indent: &str, text: &str) {
        self.add(&[indent, "// ", text, "\n"]);
    }

    /// At the end of a line.
    fn notes(&mut self, description: Option<&str>, default: Option<String>) {
        for (at, note) in description.into_iter().chain(default.as_deref()).enumerate() {
            self.add(&[if at == 0 { " // " } else { " " }, note]);
        }
    }

    fn kind(&mut self, schema: &Value, indent: &str) {
        if let Some(variants) = schema["oneOf"].as_array() {
            for variant in variants {
                self.add(&["\n"]);
                self.variant(variant, indent);
                self.notes(variant["description"].as_str(), default_note(variant, true));
            }
            return;
        }
        let union: Vec<_> = match schema["type"].as_str() {
            Some("object") => return self.object(schema, indent),
            Some("array") if let Some(items) = schema.get("items") => {
                self.kind(items, indent);
                return self.add(&["[]"]);
            }
            Some("array") => vec!["Array<any>".into()],
            Some("string") if texts(schema, "enum").next().is_some() => {
                texts(schema, "enum").map(|choice| format!("\"{choice}\"")).collect()
            }
            name => {
                let known = name.filter(|it| ["string", "number", "integer", "boolean"].contains(it));
                let names = known.into_iter().chain(texts(schema, "type"));
                names.map(|name| if name == "integer" { "number" } else { name }.to_owned()).collect()
            }
        };
        self.add(&[&if union.is_empty() { "any".into() } else { union.join(" | ") }]);
    }

    fn nullable_kind(&mut self, schema: &Value, indent: &str) {
        let start = self.0.len();
        self.kind(schema, indent);
        if schema["nullable"] == true && !self.0[start..].contains("null") {
            self.add(&[" | null"]);
        }
    }

    fn variant(&mut self, schema: &Value, indent: &str) {
        self.add(&[indent, " | "]);
        self.nullable_kind(schema, &format!("{indent}   "));
    }

    fn object(&mut self, schema: &Value, indent: &str) {
        schema["description"].as_str().into_iter().for_each(|text| self.comment(indent, text));
        self.add(&["{\n"]);
        let required: HashSet<_> = texts(schema, "required").collect();
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            self.preamble(property, indent);
            let head = [indent, name, if required.contains(&**name) { ":" } else { "?:" }].concat();
            match property["oneOf"].as_array() {
                Some(variants) => self.property_of_variants(&head, property, variants, indent),
                None => {
                    self.add(&[&head, " "]);
                    self.nullable_kind(property, &format!("{indent}    "));
                    self.add(&[","]);
                    self.notes(
                        None,
                        default_note(property, false).filter(|_| property.get("oneOf").is_none()),
                    );
                    self.add(&["\n"]);
                }
            }
        }
        self.add(&[indent, "}"]);
    }

    /// The comments above any property.
    fn preamble(&mut self, property: &Value, indent: &str) {
        if let Some(title) = property["title"].as_str() {
            self.comment(indent, title);
            self.add(&[indent, "//\n"]);
        }
        if let (Some(description), None) = (property["description"].as_str(), property.get("oneOf")) {
            self.comment(indent, description);
        }
        if !list(property, "examples").is_empty() {
            self.comment(indent, "Examples:");
        }
        texts(property, "examples").for_each(|example| self.comment(indent, &format!("- \"{example}\"")));
    }

    fn property_of_variants(&mut self, head: &str, property: &Value, variants: &[Value], indent: &str) {
        let own = property["description"].as_str();
        let above = own.filter(|&text| variants.first().is_none_or(|first| first["description"] != text));
        above
            .into_iter()
            .chain(default_note(property, false).as_deref())
            .for_each(|it| self.comment(indent, it));
        self.add(&[head, "\n"]);
        for (at, variant) in variants.iter().enumerate() {
            self.variant(variant, indent);
            let is_shown = |text: &&str| Some(*text) != own && (at > 0 || above.is_none());
            self.notes(variant["description"].as_str().filter(is_shown), default_note(variant, false));
            self.add(&["\n"]);
        }
        self.add(&[indent, ",\n"]);
    }
}
