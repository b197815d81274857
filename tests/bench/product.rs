//! The processes under measurement, on a database of their own.

use std::{
    fs::{self, File},
    net::TcpListener,
    path::PathBuf,
    process::{Child, Command},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};
use url::Url;

use crate::{Bench, client::Client};

#[derive(Default)]
pub struct Layout {
    /// A process for each role, even on SQLite.
    pub split: bool,
    pub extra_workers: usize,
    pub worker_flags: Vec<&'static str>,
    pub env: Vec<(&'static str, String)>,
}

pub struct Process {
    pub role: &'static str,
    pub url: String,
    pub child: Child,
    command: Command,
}

pub struct Product {
    pub processes: Vec<Process>,
    pub client: Client,
    pub folder: PathBuf,
    /// The server, and the name of the database on it.
    pub postgres: Option<(Url, String)>,
}

impl Process {
    pub async fn restart(&mut self) -> Result<()> {
        self.child.kill()?;
        self.child.wait()?;
        self.child = self.command.spawn()?;
        self.until_ready().await
    }

    async fn until_ready(&mut self) -> Result<()> {
        let client = Client::new(&self.url)?;
        let began = Instant::now();
        while client.get("/ready").await.is_err() {
            ensure!(
                self.child.try_wait()?.is_none() && began.elapsed().as_secs() < 30,
                "the {} did not start",
                self.role
            );
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl Product {
    pub async fn start(bench: &Bench, layout: Layout) -> Result<Self> {
        // Not in the temporary folder, which may be in memory.
        let name = format!("retinue_bench_{:x}", fastrand::u32(..));
        let folder = std::path::absolute("target")?.join(&name);
        fs::create_dir_all(&folder)?;
        fs::write(
            folder.join("retinue.yaml"),
            bench.model.config().to_string(),
        )?;
        let mut database = "sqlite://bench.db".to_owned();
        if let Some(mut url) = bench.args.postgres.clone() {
            PgConnection::connect(url.as_str())
                .await?
                .execute(AssertSqlSafe(format!("CREATE DATABASE {name}")))
                .await?;
            url.set_path(&name);
            database = url.into();
        }
        let workers = vec!["worker"; 1 + layout.extra_workers];
        let roles = match layout.split || bench.args.postgres.is_some() {
            true => [
                &["store", "approvals", "orchestrator"][..],
                &workers,
                &["gateway"],
            ]
            .concat(),
            false => vec!["all"],
        };
        let mut processes = Vec::new();
        let mut peers = Vec::new();
        for role in roles {
            let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
            let mut command = Command::new(std::path::absolute(&bench.args.binary)?);
            command
                .current_dir(&folder)
                .args(["serve", &format!("--listen={address}")])
                .args(&peers)
                .envs(layout.env.clone());
            command.args((role != "all").then(|| format!("--role={role}")));
            command.args(matches!(role, "all" | "store").then(|| format!("--database={database}")));
            command.args(layout.worker_flags.iter().filter(|_| role == "worker"));
            command.stderr(
                File::options()
                    .create(true)
                    .append(true)
                    .open(folder.join("log"))?,
            );
            let mut process = Process {
                role,
                url: format!("http://{address}"),
                child: command.spawn()?,
                command,
            };
            process.until_ready().await?;
            peers.extend(
                matches!(role, "store" | "approvals" | "orchestrator")
                    .then(|| format!("--{role}={}", process.url)),
            );
            processes.push(process);
        }
        let client = Client::new(processes.last().map_or("", |gateway| &gateway.url))?;
        Ok(Self {
            processes,
            client,
            folder,
            postgres: bench.args.postgres.clone().map(|server| (server, name)),
        })
    }

    pub async fn stop(mut self) -> Result<()> {
        self.processes.clear();
        if let Some((server, name)) = &self.postgres {
            let drop = AssertSqlSafe(format!("DROP DATABASE {name} WITH (FORCE)"));
            PgConnection::connect(server.as_str())
                .await?
                .execute(drop)
                .await?;
        }
        Ok(fs::remove_dir_all(&self.folder)?)
    }

    /// The bytes of all stored runs and their logs, without the database's own overhead.
    pub async fn stored_bytes(&self) -> Result<f64> {
        let sql = "SELECT coalesce(sum(length(data)), 0) FROM (SELECT data FROM runs UNION ALL \
            SELECT data FROM log) stored";
        let bytes: i64 = match &self.postgres {
            Some((server, name)) => {
                let mut url = server.clone();
                url.set_path(name);
                sqlx::query_scalar(sql)
                    .fetch_one(&mut PgConnection::connect(url.as_str()).await?)
                    .await?
            }
            None => {
                let url = format!("sqlite://{}/bench.db?mode=ro", self.folder.display());
                sqlx::query_scalar(sql)
                    .fetch_one(&mut sqlx::SqliteConnection::connect(&url).await?)
                    .await?
            }
        };
        Ok(bytes as f64)
    }
}
