//! Keeping a SQLite database's files from other users of the machine, and out of git.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

/// The folder of the default database, which holds nothing else.
const OWN_FOLDER: &str = ".retinue";
const PRIVATE_FOLDER: u32 = 0o700;
const PRIVATE_FILE: u32 = 0o600;

/// Creates whatever is missing, and returns the file to lock. A folder that the user made is left
/// as it is.
pub(super) fn prepare(database: &Path) -> io::Result<File> {
    if let Some(folder) = database
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        && (!folder.exists() || folder.ends_with(OWN_FOLDER))
    {
        DirBuilder::new()
            .recursive(true)
            .mode(PRIVATE_FOLDER)
            .create(folder)?;
        restrict(folder, PRIVATE_FOLDER);
        let ignore = folder.join(".gitignore");
        if !ignore.exists() {
            fs::write(ignore, "*\n")?;
        }
    }
    // SQLite gives the files that it adds the mode of this one.
    if !database.exists() {
        create(database)?;
    }
    for suffix in ["", "-wal", "-shm"] {
        let mut path = database.as_os_str().to_owned();
        path.push(suffix);
        restrict(Path::new(&path), PRIVATE_FILE);
    }
    create(&database.with_added_extension("lock"))
}

fn create(path: &Path) -> io::Result<File> {
    File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .mode(PRIVATE_FILE)
        .open(path)
}

/// A mounted volume may belong to another user, or have no modes, and can still be used.
fn restrict(path: &Path, mode: u32) {
    match fs::set_permissions(path, Permissions::from_mode(mode)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            tracing::warn!("cannot make {} private: {error}", path.display());
        }
        _ => {}
    }
}
