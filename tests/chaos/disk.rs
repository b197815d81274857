//! A small disk that can be filled up, mounted in a namespace so that it takes no privileges.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

pub struct Disk {
    /// Keeps the namespace alive while the server is dead, and exits when its stdin closes.
    holder: Child,
    /// The mount point, as processes inside see it.
    pub folder: PathBuf,
}

impl Disk {
    pub fn mount(folder: &Path) -> Self {
        fs::create_dir(folder).unwrap();
        let mut command = Command::new("unshare");
        command.args([
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            r#"mount -t tmpfs -o size=768m tmpfs "$0" && echo && read _"#,
        ]);
        let mut holder = command
            .arg(folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        assert!(
            BufReader::new(holder.stdout.take().unwrap())
                .lines()
                .next()
                .is_some(),
            "cannot mount a disk"
        );
        Self {
            holder,
            folder: folder.to_owned(),
        }
    }

    /// The words that run a command inside.
    pub fn launcher(&self) -> Vec<String> {
        let target = self.holder.id().to_string();
        [
            "nsenter",
            "--target",
            &target,
            "--user",
            "--mount",
            "--preserve-credentials",
        ]
        .map(str::to_owned)
        .into()
    }

    /// A file on the disk, as seen from outside.
    pub fn file(&self, name: &str) -> PathBuf {
        format!(
            "/proc/{}/root{}/{name}",
            self.holder.id(),
            self.folder.display()
        )
        .into()
    }

    pub async fn fill(&self) {
        let mut ballast = File::create(self.file("ballast")).unwrap();
        let full = tokio::task::spawn_blocking(move || io::copy(&mut io::repeat(0), &mut ballast))
            .await
            .unwrap();
        assert_eq!(full.unwrap_err().kind(), io::ErrorKind::StorageFull);
    }

    pub fn free(&self) {
        fs::remove_file(self.file("ballast")).unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.holder.wait().ok();
    }
}
