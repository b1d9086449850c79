//! Whether a template takes a message's content as a list of parts.
//!
//! Engines decide that by whether it loops over a message's content, and so must we.

use std::collections::HashSet;

use serde_json::Value;

/// `tree` is a template's syntax tree.
pub(crate) fn takes_parts(tree: &Value) -> bool {
    let loops = nodes(tree, "ForLoop");
    let macros = nodes(tree, "Macro");
    let mut lists = HashSet::from(["messages"]);
    let is_list =
        |lists: &HashSet<&str>, node| variable(source(node)).is_some_and(|name| lists.contains(name));
    while let Some(alias) = nodes(tree, "Set")
        .into_iter()
        .filter(|set| is_list(&lists, &set["expr"]))
        .find_map(|set| variable(&set["target"]).filter(|name| !lists.contains(name)))
    {
        lists.insert(alias);
    }
    let over_messages = loops.iter().filter(|it| is_list(&lists, &it["iter"]));
    let messages: HashSet<_> = over_messages.filter_map(|it| variable(&it["target"])).collect();
    let is_content = |node| owner_of_content(source(node)).is_some_and(|name| messages.contains(name));

    let loops_over =
        |within, name| nodes(within, "ForLoop").iter().filter(|it| variable(&it["iter"]) == name).count();
    let content_loops_in_macros: usize = macros.iter().map(|it| loops_over(it, Some("content"))).sum();
    let loops_over_an_argument = |called: &&'_ Value| {
        let calls =
            nodes(tree, "Call").into_iter().filter(|call| variable(&call["expr"]) == called["name"].as_str());
        let mut arguments = calls.flat_map(|call| call["args"].as_array().into_iter().flatten().enumerate());
        arguments.any(|(at, argument)| {
            let (name, value) = match argument.get("Kwarg") {
                Some(pair) => (pair[0].as_str(), &pair[1]),
                None => (variable(&called["args"][at]), &argument["Pos"]),
            };
            name.is_some()
                && is_content(value)
                && nodes(called, "ForLoop").iter().any(|it| variable(&it["iter"]) == name)
        })
    };
    loops.iter().any(|it| is_content(&it["iter"]))
        || loops_over(tree, Some("content")) > content_loops_in_macros
        || macros.iter().any(loops_over_an_argument)
}

/// A node's fields, if it is of this kind.
fn fields<'a>(node: &'a Value, kind: &str) -> Option<&'a Value> {
    let is_it = ["stmt", "expr"].iter().any(|&tag| node[tag] == kind);
    is_it.then(|| &node["inner"][0])
}

fn nodes<'a>(tree: &'a Value, kind: &str) -> Vec<&'a Value> {
    let mut open = vec![tree];
    let mut found = Vec::new();
    while let Some(node) = open.pop() {
        found.extend(fields(node, kind));
        open.extend(node.as_array().into_iter().flatten());
        open.extend(node.as_object().into_iter().flat_map(|object| object.values()));
    }
    found
}

/// What filters, tests and slices are applied to.
fn source(mut node: &Value) -> &Value {
    while let Some(outer) = ["Filter", "Test", "Slice"].iter().find_map(|kind| fields(node, kind)) {
        node = &outer["expr"];
    }
    node
}

fn variable(node: &Value) -> Option<&str> {
    fields(node, "Var")?["id"].as_str()
}

/// The `x` of `x.content` or `x['content']`.
fn owner_of_content(node: &Value) -> Option<&str> {
    let by_name = fields(node, "GetAttr").filter(|it| it["name"] == "content");
    let is_key =
        |it: &&Value| fields(&it["subscript_expr"], "Const").is_some_and(|key| key["value"] == "content");
    variable(&by_name.or(fields(node, "GetItem").filter(is_key))?["expr"])
}
