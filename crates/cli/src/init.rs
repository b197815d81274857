//! `retinue init`.

use std::{fs, path::Path, process::ExitCode};

use anyhow::{anyhow, ensure};

use crate::terminal;

const FILES: [(&str, &str); 2] = [
    ("retinue.yaml", include_str!("../template/retinue.yaml")),
    ("script.yaml", include_str!("../template/script.yaml")),
];

pub fn init(folder: &Path) -> anyhow::Result<ExitCode> {
    for path in FILES.map(|(name, _)| folder.join(name)) {
        ensure!(!path.exists(), "{} is there already; name another folder", path.display());
    }
    let written = fs::create_dir_all(folder)
        .and_then(|()| FILES.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text)));
    written.map_err(|error| anyhow!("cannot write to {}: {error}", folder.display()))?;
    let place = if folder == Path::new(".") { "here".to_owned() } else { format!("in {}", folder.display()) };
    terminal::print(&format!(
        "Wrote retinue.yaml and script.yaml. Try this {place}:\n\n  retinue run lead \"Should we try it?\""
    ))?;
    Ok(ExitCode::SUCCESS)
}
