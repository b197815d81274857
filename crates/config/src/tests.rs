use std::path::Path;

use serde_json::json;

use super::*;

fn parse(text: &str) -> Result<Config, Problems> {
    Config::parse(text, Path::new("retinue.yaml"), None)
}

/// Each problem as `line: cause | fix`.
fn problems(text: &str) -> Vec<String> {
    let Problems(found) = parse(text).expect_err("the text has mistakes");
    found
        .iter()
        .map(|problem| {
            format!(
                "{}: {} | {}",
                problem.line.unwrap_or(0),
                problem.cause,
                problem.fix
            )
        })
        .collect()
}

#[track_caller]
fn assert_problems(text: &str, expected: &[&str]) {
    let found = problems(text);
    assert_eq!(found.len(), expected.len(), "{found:#?}");
    for (found, pieces) in found.iter().zip(expected) {
        assert!(
            pieces.split('*').all(|piece| found.contains(piece)),
            "{found:?} lacks {pieces:?}"
        );
    }
}

const TEAM: &str = "
agents:
  lead: { model: openai/m, instructions: نسّق العمل, subagents: [helper] }
  helper: { model: openrouter/vendor/m, description: Helps }
";

#[test]
fn defaults_are_those_of_the_manual() {
    let config = parse(TEAM).unwrap();
    let lead = config.agents["lead"].local().unwrap();
    assert_eq!(
        (
            lead.max_steps,
            lead.max_subagent_depth,
            lead.max_handoffs,
            lead.max_background
        ),
        (10, 1, 5, 3)
    );
    assert_eq!(
        (lead.max_result_chars, lead.max_step_result_chars),
        (100_000, 400_000)
    );
    assert_eq!(
        config.agents["helper"].local().unwrap().models[0].name,
        "vendor/m"
    );
}

#[test]
fn every_mistake_is_listed_with_its_line_and_fix() {
    let text = "\
tools:
  refund:
    http: { url: nowhere }
    needs_aproval: always
agents:
  lead:
    model: opnai/m
    max_steps: many
    tools: [refund, refnd]
    subagents: [helper, ghost]
  helper:
    model: openai/m
";
    assert_problems(
        text,
        &[
            "3: tools.refund.http.url*URL",
            "4: *unknown key `needs_aproval`*did you mean `needs_approval`?",
            "7: *`opnai` is not defined*did you mean `openai`?",
            "8: *whole number",
            "9: *`refnd` is not defined*did you mean `refund`?",
            "10: *`ghost` is not defined",
            "10: *`helper` has no description",
        ],
    );
}

#[test]
fn files_as_editors_save_them_mean_the_same() {
    let fingerprint = |text: &str| parse(text).unwrap().agents["lead"].fingerprint.clone();
    let json = json!({ "agents": {
        "lead": { "subagents": ["helper"], "instructions": "نسّق العمل", "model": "openai/m" },
        "helper": { "model": "openrouter/vendor/m", "description": "Helps" },
    }});
    let tabbed_json = serde_json::to_string_pretty(&json)
        .unwrap()
        .replace("  ", "\t");
    for variant in [
        format!("\u{feff}{TEAM}"),
        TEAM.replace('\n', "\r\n"),
        format!("---{TEAM}\n\n"),
        tabbed_json,
    ] {
        assert_eq!(fingerprint(&variant), fingerprint(TEAM), "{variant:?}");
    }
}

#[test]
fn broken_syntax_names_its_line() {
    assert_problems(
        "agents:\n  lead:\n\tmodel: openai/m\n",
        &["3: not valid YAML*spaces"],
    );
    assert_problems(
        "agents:\n  a: { model: openai/m }\n  a: { model: openai/n }\n",
        &["3: *duplicate"],
    );
    assert_problems(
        "agents:\n  a:\n    model:\u{a0}openai/m\n    max_steps: 3\n",
        &["line 3 has a non-breaking space"],
    );
}

#[test]
fn a_file_with_nothing_in_it_is_a_mistake() {
    assert_problems("# agents go here\n", &["the file is empty"]);
}

#[test]
fn anchors_and_merges_are_followed() {
    let config = parse(
        "agents:\n  a: &base { model: openai/m, max_steps: 3 }\n  b: { <<: *base, max_steps: 4 }",
    )
    .unwrap();
    let b = config.agents["b"].local().unwrap();
    assert_eq!((b.models[0].id.as_str(), b.max_steps), ("openai/m", 4));
}

#[test]
fn tool_names_may_not_clash() {
    let text = "
tools: { task: { caller: true }, transfer_to_b: { caller: true } }
agents:
  a: { model: openai/m, tools: [task, transfer_to_b], subagents: [b], handoffs: [b] }
  b: { model: openai/m, description: B, tools: [task] }
";
    assert_problems(
        text,
        &[
            "`task`*`subagents` adds",
            "two tools are named `transfer_to_b`",
        ],
    );
}

#[test]
fn handoff_targets_are_checked() {
    let text = "
agents:
  a: { model: openai/m, handoffs: [a, b, b, far, bare, { agent: described_here, description: D }] }
  b: { model: openai/m, description: B }
  far: { description: F, remote: { url: 'https://example.com' } }
  bare: { model: openai/m }
  described_here: { model: openai/m }
";
    assert_problems(
        text,
        &[
            "itself",
            "`b` is listed twice",
            "`far` is remote",
            "`bare` has no description",
        ],
    );
}

#[test]
fn a_cost_limit_needs_a_price_for_every_model_in_the_tree() {
    let text = "
prices: { openai/m: { input: 1, output: 2 } }
agents:
  lead: { model: openai/m, subagents: [helper], limits: { max_cost_usd: 1 } }
  helper: { model: openai/other, description: H }
  unrelated: { model: openai/third }
";
    assert_problems(text, &["`openai/other` has no price"]);
}

#[test]
fn conditions_are_compiled_at_load() {
    let gated = |gate: &str| format!("tools:\n  t: {{ caller: true, needs_approval: \"{gate}\" }}");
    assert_problems(&gated("alwys"), &["did you mean `always`?"]);
    assert_problems(&gated("args.amount >"), &["not a valid CEL"]);
    let config = parse(&gated(
        "args.n + 1 > 2 && args.tags.exists(tag, tag == 'x')",
    ))
    .unwrap();
    let Gate::When(Condition::Cel(condition)) = &config.tools["t"].gate else {
        panic!("not a condition")
    };
    assert_eq!(
        condition.evaluate(&json!({ "args": { "n": 2, "tags": ["x"] } }), || false),
        Some(json!(true))
    );
    assert_eq!(
        condition.evaluate(&json!({ "args": { "n": 1, "tags": ["x"] } }), || false),
        Some(json!(false))
    );
    assert_eq!(condition.evaluate(&json!({ "args": {} }), || false), None);
}

#[test]
fn a_pasted_secret_is_refused_without_being_repeated() {
    let found = problems(
        "providers:\n  p: { api: openai-chat, base_url: 'http://u:hunter2@h', api_key_env: \
         sk-hunter2 }",
    );
    assert_eq!(found.len(), 2);
    assert!(!found.concat().contains("hunter2"), "{found:?}");
}

#[test]
fn a_scripts_mistakes_name_its_own_file_and_nothing_falls_back_to_it() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(
        folder.path().join("s.yaml"),
        "lead:\n  - text: hi\n  - txt: oops\n",
    )
    .unwrap();
    let text = "providers: { s: { api: script, file: s.yaml } }\nagents: { a: { model: openai/m, \
        fallback_models: [s/m] } }";
    let Problems(found) =
        Config::parse(text, &folder.path().join("retinue.yaml"), None).unwrap_err();
    assert!(
        found[0].cause.contains("a script cannot stand in"),
        "{found:?}"
    );
    assert_eq!((found[1].file.as_str(), found[1].line), ("s.yaml", Some(3)));
}

#[test]
fn registered_agents_can_name_but_not_define_reach() {
    let config = parse(TEAM).unwrap();
    let extended = config
        .with_registered([("extra", r#"{"model": "openai/m", "subagents": ["helper"]}"#)])
        .unwrap();
    assert!(extended.agents["extra"].registered);
    for (name, definition, cause) in [
        (
            "extra",
            r#"{"remote": {"url": "https://example.com"}}"#,
            "cannot be remote",
        ),
        (
            "extra",
            r#"{"model": "openai/m", "tools": ["shell"]}"#,
            "`shell` is not defined",
        ),
        (
            "lead",
            r#"{"model": "openai/m"}"#,
            "a configured agent has this name",
        ),
    ] {
        assert!(
            config
                .with_registered([(name, definition)])
                .unwrap_err()
                .to_string()
                .contains(cause),
            "{definition}"
        );
    }
}

#[test]
fn misspelt_tools_in_policy_are_caught_even_beside_a_source() {
    let text = "
mcp_servers: { git: { command: [git-mcp] } }
tools: { refund: { command: [echo] } }
agents:
  lead:
    model: openai/m
    permissions: [{ tool: [refnud, gti/push, git/push, git/refunds, status], action: deny }]
    guardrails: [{ on: tool, tools: refunf, regex: x }]
";
    assert_problems(
        text,
        &[
            "`refnud`*did you mean `refund`?",
            "no MCP server or extension `gti`",
            "`refunf`*did you mean `refund`?",
        ],
    );
}

#[test]
fn a_safety_key_without_a_value_is_a_mistake() {
    let text = "
auth:
  api_keys: { app: { key_env: KEY, scopes: , agents: } }
tools:
  pay: { command: [echo], needs_approval: , approval_roles: , description: }
agents:
  lead:
    model: openai/m
    subagents:
    guardrails:
    hooks: { before_tool: }
    limits: { max_tokens: }
    permissions: [{ tool: pay, when: , action: allow }]
";
    let found = problems(text);
    let keys = [
        "scopes",
        "agents",
        "needs_approval",
        "approval_roles",
        "guardrails",
        "before_tool",
        "max_tokens",
        "when",
    ];
    assert_eq!(found.len(), keys.len(), "{found:#?}");
    for key in keys {
        assert!(
            found
                .iter()
                .any(|problem| problem.contains(&format!("`{key}` has no value"))),
            "{key}: {found:#?}"
        );
    }
    let empty = "
mcp_servers: { files: { command: [serve], tools: { write: } } }
agents: { lead: { model: openai/m, guardrails: [{ on: [], max_length: 9 }] } }
";
    assert_problems(empty, &["`write` has no value", "`on` has no value"]);
    let definition = [("own", r#"{"model": "openai/m", "sandbox": null}"#)];
    assert!(
        parse(TEAM)
            .unwrap()
            .with_new_registered(definition, Some("own"))
            .is_err()
    );
}

#[test]
fn a_condition_that_can_double_its_way_out_of_memory_is_refused() {
    let tool = |condition: String| {
        json!({ "tools": { "pay": { "command": ["true"], "needs_approval": condition } } })
            .to_string()
    };
    for start in ["args.text", "'x'"] {
        let doubling = format!("size([{start}]{}[0]) > 0", ".map(a, a + a)".repeat(40));
        assert_problems(&tool(doubling), &["over 64 times"]);
    }
    let names: Vec<_> = (0..200).map(|number| format!("'n{number}'")).collect();
    let ordinary = format!(
        "args.a + args.b > 9 || args.l.filter(x, x > 1).map(x, x + 1).exists(x, x in [{}])",
        names.join(",")
    );
    parse(&tool(ordinary)).unwrap();
    assert_problems(
        &tool("args.text.matches(args.pattern)".to_owned()),
        &["not a literal"],
    );
    parse(&tool(
        "args.text.matches('^a+$') || matches(args.text, 'b')".to_owned(),
    ))
    .unwrap();
}
