//! The folder in which one program has its copy of a workspace.
//!
//! What the program leaves there is not trusted: no link leads a read out of it.

use std::{
    env, fs,
    io::{self, Read, Write},
    mem,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use cap_std::{
    ambient_authority,
    fs::{Dir, Metadata, MetadataExt, OpenOptions, OpenOptionsExt, Permissions},
};
use retinue_model::{Code, Failure, WorkspaceFile, WorkspacePath};
use retinue_proto::limits::MAX_FILE_BYTES;
use rustix::fs::{OFlags, fstatvfs};

use crate::{blocking, failed};

const PREFIX: &str = "retinue-workspace-";
/// The program has only this folder in it, so it can neither lock nor open up the rest.
const FILES: &str = "files";
/// A program may pass the workspace's limits for a while, as a build does, but not these.
const MAX_BYTES: u64 = 1 << 30;
const MAX_ENTRIES: usize = 100_000;
const CLEANING_PERIOD: Duration = Duration::from_mins(10);
/// A younger folder may be about to be locked.
const MIN_ABANDONED_AGE: Duration = Duration::from_secs(10);

pub(super) struct Scratch {
    home: PathBuf,
    dir: Dir,
    /// How many blocks of its disk were free at first.
    room: u64,
    /// Released by the system however the process ends.
    _lock: fs::File,
}

/// What a program has left.
pub(super) struct Survey {
    pub files: Vec<Found>,
    /// Links, pipes and the like, and files whose names cannot be paths of a workspace.
    pub unusable: Vec<String>,
}

pub(super) struct Found {
    pub path: WorkspacePath,
    pub size: u64,
    pub is_executable: bool,
}

/// What to do about what a program has taken the permissions from.
#[derive(Clone, Copy, PartialEq)]
enum Closed {
    /// It is still at work.
    Skip,
    Open,
}

impl Scratch {
    pub fn create() -> Result<Self, Failure> {
        let create = || {
            let private = fs::Permissions::from_mode(0o700);
            let home = tempfile::Builder::new()
                .prefix(PREFIX)
                .permissions(private)
                .tempdir()?;
            let lock = fs::File::open(&home)?;
            lock.lock()?;
            let dir = Dir::open_ambient_dir(&home, ambient_authority())?;
            dir.create_dir(FILES)?;
            Ok(Self {
                room: fstatvfs(&dir)?.f_bavail,
                home: home.keep(),
                dir,
                _lock: lock,
            })
        };
        create().map_err(trouble)
    }

    /// The program's own folder.
    pub fn path(&self) -> PathBuf {
        self.home.join(FILES)
    }

    pub fn write(&self, version: &WorkspaceFile, data: &[u8]) -> Result<(), Failure> {
        let path = Path::new(FILES).join(version.path.as_str());
        if let Some(folder) = path.parent() {
            self.dir.create_dir_all(folder).map_err(trouble)?;
        }
        let mut options = OpenOptions::new();
        options.write(true).create_new(true);
        options.mode(if version.is_executable { 0o755 } else { 0o644 });
        let mut file = self.dir.open_with(path, &options).map_err(trouble)?;
        file.write_all(data).map_err(trouble)
    }

    pub fn read(&self, path: &WorkspacePath) -> Result<Vec<u8>, Failure> {
        let mut options = OpenOptions::new();
        // A pipe would never open.
        options
            .read(true)
            .custom_flags(OFlags::NONBLOCK.bits() as i32);
        let path = Path::new(FILES).join(path.as_str());
        let file = self.dir.open_with(path, &options).map_err(trouble)?;
        let mut data = Vec::new();
        let mut start = file.take(MAX_FILE_BYTES as u64);
        start.read_to_end(&mut data).map_err(trouble)?;
        Ok(data)
    }

    pub fn check_size(&self) -> Result<(), Failure> {
        // A file without a name, or in a closed folder, shows only in what is left of the disk.
        let room = fstatvfs(&self.dir)
            .map_err(|error| trouble(error.into()))?
            .f_bavail;
        if room < self.room / 10 {
            return Err(Code::QuotaExceeded.because(
                "The worker's disk was filling up, so the command was stopped and nothing was \
                 changed.",
            ));
        }
        walk(&self.dir, Closed::Skip).map(drop)
    }

    /// Call it once the program has ended.
    pub fn survey(&self) -> Result<Survey, Failure> {
        let mut survey = Survey {
            files: Vec::new(),
            unusable: Vec::new(),
        };
        for (path, metadata) in walk(&self.dir, Closed::Open)? {
            let name = path.strip_prefix(FILES).unwrap_or(&path);
            let path = name
                .to_str()
                .and_then(|name| WorkspacePath::parse(name).ok());
            match path.filter(|_| metadata.is_file()) {
                Some(path) => survey.files.push(Found {
                    path,
                    size: metadata.len(),
                    is_executable: metadata.mode() & 0o100 != 0,
                }),
                None => survey.unusable.push(name.display().to_string()),
            }
        }
        Ok(survey)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let home = mem::take(&mut self.home);
        tokio::task::spawn_blocking(move || remove(&home));
    }
}

/// Everything but the folders.
fn walk(top: &Dir, closed: Closed) -> Result<Vec<(PathBuf, Metadata)>, Failure> {
    let mut waiting = vec![PathBuf::from(FILES)];
    let mut found = Vec::new();
    let mut entries = 0;
    let mut bytes = 0_u64;
    while let Some(path) = waiting.pop() {
        let (metadata, inside) = match look_at(top, &path, closed) {
            Ok(seen) => seen,
            Err(_) if closed == Closed::Skip => continue,
            Err(error) => return Err(trouble(error)),
        };
        entries += inside.len();
        waiting.extend(inside);
        if !metadata.is_dir() {
            bytes = bytes.saturating_add(metadata.len());
            found.push((path, metadata));
        }
        if entries > MAX_ENTRIES || bytes > MAX_BYTES {
            return Err(Code::QuotaExceeded.because(format!(
                "The command wrote more than {MAX_ENTRIES} files or {} GiB, so nothing was \
                 changed.",
                MAX_BYTES >> 30
            )));
        }
    }
    Ok(found)
}

/// What is at a path and, if that is a folder, the paths in it.
fn look_at(top: &Dir, path: &Path, closed: Closed) -> io::Result<(Metadata, Vec<PathBuf>)> {
    let metadata = top.symlink_metadata(path)?;
    let needed = if metadata.is_dir() { 0o700 } else { 0o400 };
    if closed == Closed::Open && !metadata.is_symlink() && metadata.mode() & needed != needed {
        let opened = fs::Permissions::from_mode(metadata.mode() | needed);
        top.set_permissions(path, Permissions::from_std(opened))?;
    }
    let mut inside = Vec::new();
    if metadata.is_dir() {
        for entry in top.read_dir(path)?.take(MAX_ENTRIES + 1) {
            inside.push(path.join(entry?.file_name()));
        }
    }
    Ok((metadata, inside))
}

fn remove(home: &Path) {
    if fs::remove_dir_all(home).is_err()
        && let Ok(dir) = Dir::open_ambient_dir(home, ambient_authority())
    {
        walk(&dir, Closed::Open).ok();
        fs::remove_dir_all(home).ok();
    }
}

/// A process that is killed leaves its copies behind.
pub(crate) async fn keep_removing_abandoned() {
    loop {
        blocking(|| remove_abandoned().map_err(trouble)).await.ok();
        tokio::time::sleep(CLEANING_PERIOD).await;
    }
}

fn remove_abandoned() -> io::Result<()> {
    for entry in fs::read_dir(env::temp_dir())?.flatten() {
        let is_old = |metadata: fs::Metadata| {
            let age = metadata.modified().ok().and_then(|at| at.elapsed().ok());
            metadata.is_dir() && age > Some(MIN_ABANDONED_AGE)
        };
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.metadata().is_ok_and(is_old)
            && fs::File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok())
        {
            remove(&entry.path());
        }
    }
    Ok(())
}

fn trouble(error: io::Error) -> Failure {
    failed(format!(
        "The copy of the workspace in the worker's temporary folder cannot be used ({error}), so \
         nothing was changed."
    ))
}
