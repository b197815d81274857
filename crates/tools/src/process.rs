//! Starting a program: with no shell, with only the environment that it is given, and perhaps in a
//! sandbox.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
};

use retinue_config::{Command, Skill};
use retinue_mesh::Permit;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Child;

use crate::skills;

/// What programs and their libraries need, read-only. Not all of `/etc`, which holds secrets.
const SYSTEM: [&str; 9] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/localtime",
];

/// A sandboxed program's own folder, which is in memory and ends with it.
const PRIVATE: &str = "/sandbox";
const PRIVATE_BYTES: &str = "268435456";

/// Ends a program and all that it started.
pub(crate) struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            kill_process_group(group, Signal::KILL).ok();
        }
    }
}

/// What a sandbox has beside the system's programs and what its command may read.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mounts<'a> {
    /// A folder in place of the one in memory.
    pub workspace: Option<&'a Path>,
    pub skills: &'a [Arc<Skill>],
}

/// With `mounts`, it runs in a sandbox. All three of its streams are pipes. The error is a
/// sentence.
pub(crate) fn start(
    command: &Command,
    mounts: Option<Mounts<'_>>,
    more_env: impl IntoIterator<Item = (&'static str, String)>,
    _: Permit,
) -> Result<(Child, Group), String> {
    let program = locate(&command.program, &command.folder).ok_or_else(|| {
        format!(
            "Cannot run `{}`: there is no such program.",
            command.program
        )
    })?;
    let mut process = match mounts {
        Some(mounts) => sandbox(command, &program, mounts)?,
        None => tokio::process::Command::new(program),
    };
    let child = process
        .args(&command.arguments)
        .current_dir(&command.folder)
        .env_clear()
        .envs(
            command
                .variables()
                .filter_map(|name| Some((name, env::var_os(name)?))),
        )
        .envs(more_env)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn()
        .map_err(|error| format!("Cannot run `{}`: {error}", command.program))?;
    let group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));
    Ok((child, group))
}

/// The program gets no `PATH` unless its definition names it, so it is looked up in this process's.
fn locate(program: &str, folder: &Path) -> Option<PathBuf> {
    if program.contains('/') {
        return Some(folder.join(program)).filter(|file| file.is_file());
    }
    env::split_paths(&env::var_os("PATH")?)
        .map(|place| place.join(program))
        .find(|file| file.is_file())
}

/// If bubblewrap cannot set any of this up it fails, and the program never starts.
fn sandbox(
    command: &Command,
    program: &Path,
    mounts: Mounts<'_>,
) -> Result<tokio::process::Command, String> {
    let missing = "This command must run in a sandbox, and bubblewrap (`bwrap`) is not \
        installed. It did not run.";
    let mut bwrap = tokio::process::Command::new(locate("bwrap", &command.folder).ok_or(missing)?);
    bwrap.args([
        "--unshare-all",
        "--cap-drop",
        "ALL",
        "--die-with-parent",
        "--new-session",
        "--proc",
        "/proc",
        "--dev",
        "/dev",
    ]);
    for folder in ["/tmp", "/dev/shm", PRIVATE] {
        bwrap.args(["--size", PRIVATE_BYTES, "--tmpfs", folder]);
    }
    if let Some(folder) = mounts.workspace {
        bwrap.arg("--bind").arg(folder).arg(PRIVATE);
    }
    for skill in mounts.skills {
        let place = skills::place_in_sandbox(skill);
        for part in &skill.parts {
            bwrap
                .arg("--ro-bind-try")
                .arg(skill.folder.join(part))
                .arg(place.join(part));
        }
    }
    for path in SYSTEM {
        bwrap.args(["--ro-bind-try", path, path]);
    }
    for path in &command.readable {
        // Joining keeps an absolute path as it is, and puts a relative one where the program will
        // look for it.
        bwrap
            .arg("--ro-bind")
            .arg(command.folder.join(path))
            .arg(Path::new(PRIVATE).join(path));
    }
    let is_visible = |folder: &Path| program.starts_with(folder);
    if !SYSTEM
        .iter()
        .map(Path::new)
        .chain(command.readable.iter().map(PathBuf::as_path))
        .any(is_visible)
    {
        bwrap.arg("--ro-bind").args([program, program]);
    }
    // Both are in memory, and have no size limit.
    bwrap.args(["--remount-ro", "/dev", "--remount-ro", "/"]);
    bwrap
        .args(["--chdir", PRIVATE, "--"].map(OsString::from))
        .arg(program);
    Ok(bwrap)
}
