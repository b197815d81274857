//! The commands that only read or write files: `init`, `check`, `schema` and `completions`.

use std::{fs, path::Path, process::ExitCode};

use anyhow::{anyhow, ensure};
use clap::CommandFactory;
use serde_json::json;

use crate::{
    args::{Cli, Source},
    terminal,
};

pub fn init(folder: &Path, json: bool) -> anyhow::Result<ExitCode> {
    let files = [
        ("retinue.yaml", include_str!("../template/retinue.yaml")),
        ("script.yaml", include_str!("../template/script.yaml")),
        (
            "retinue.schema.json",
            &format!("{:#}\n", retinue_config::json_schema()),
        ),
    ];
    let paths = files.map(|(name, _)| folder.join(name));
    for path in &paths {
        ensure!(
            !path.exists(),
            "{} is there already; name another folder",
            path.display()
        );
    }
    let written = fs::create_dir_all(folder).and_then(|()| {
        files
            .iter()
            .try_for_each(|(name, text)| fs::write(folder.join(name), text))
    });
    written.map_err(|error| anyhow!("cannot write to {}: {error}", folder.display()))?;
    if json {
        terminal::print_value(&json!({ "files": paths.map(|path| path.display().to_string()) }))?;
    } else {
        let place = if folder == Path::new(".") {
            "here".to_owned()
        } else {
            format!("in {}", folder.display())
        };
        let names = files.map(|(name, _)| name).join(", ");
        terminal::print(&format!(
            "Wrote {names}. Try this {place}:\n\n  retinue run lead \"Should we try it?\""
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

pub fn check(source: &Source, json: bool) -> anyhow::Result<ExitCode> {
    let config = match source.load() {
        Err(problems) if json => {
            let problems = problems.0.iter().map(|problem| {
                json!({
                    "code": "CONFIG_INVALID",
                    "file": problem.file,
                    "line": problem.line,
                    "cause": problem.cause,
                    "fix": problem.fix,
                })
            });
            terminal::print_value(
                &json!({ "valid": false, "problems": problems.collect::<Vec<_>>() }),
            )?;
            return Ok(ExitCode::FAILURE);
        }
        loaded => loaded?,
    };
    let agents: Vec<_> = config.agents.keys().collect();
    let tools: Vec<_> = config.tools.keys().collect();
    let entries = config.entries();
    if json {
        terminal::print_value(
            &json!({ "valid": true, "agents": agents, "entries": entries, "tools": tools }),
        )?;
    } else {
        terminal::print(&format!(
            "{} is valid: {} agent(s), {} tool(s)",
            source.path().display(),
            agents.len(),
            tools.len()
        ))?;
        terminal::print(&format!(
            "Entries: {}",
            if entries.is_empty() {
                "none".to_owned()
            } else {
                entries.join(", ")
            }
        ))?;
    }
    for doubt in config.doubts_about_entries() {
        terminal::note(&doubt);
    }
    Ok(ExitCode::SUCCESS)
}

pub fn schema() -> anyhow::Result<ExitCode> {
    terminal::print(&format!("{:#}", retinue_config::json_schema()))?;
    Ok(ExitCode::SUCCESS)
}

pub fn completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "retinue", &mut script);
    terminal::print(&String::from_utf8(script)?)?;
    Ok(ExitCode::SUCCESS)
}
