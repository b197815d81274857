//! The processes under test and their database, each of which can be started again.

use std::{
    cell::{Cell, RefCell},
    fs,
    path::PathBuf,
    time::Duration,
};

use sqlx::{Connection, PgConnection, SqliteConnection};
use tokio::sync::Mutex;

use super::{cast::NAME_VARIABLE, disk::Disk, records::Records};
use crate::support::*;

pub const LEASE: Duration = Duration::from_secs(2);

pub struct Member {
    pub name: String,
    pub role: &'static str,
    pub line: Line,
    /// Held for as long as a fault is on it.
    pub server: Mutex<Option<Server>>,
    address: Address,
    flags: Vec<String>,
}

pub enum Storage {
    Postgres(Box<Mutex<PostgresContainer>>, Address),
    Sqlite(Disk),
}

pub struct Cluster {
    pub members: Vec<Member>,
    pub storage: Storage,
    pub records: Records,
    folder: PathBuf,
    config: RefCell<Value>,
    starts: Cell<u32>,
}

impl Member {
    fn new(role: &'static str, number: u32) -> Self {
        let name = format!("{role}{number}");
        let flags = Vec::new();
        Self {
            name,
            role,
            line: Line::new(),
            server: Mutex::default(),
            address: Address::default(),
            flags,
        }
    }
}

impl Cluster {
    pub async fn mesh(s: &Scenario, records: &Records) -> Self {
        let postgres = PostgresContainer::start().await;
        let database = Address::new(postgres.address().await.into());
        let roles = [
            ("store", 2),
            ("approvals", 2),
            ("orchestrator", 2),
            ("worker", 3),
            ("gateway", 2),
        ];
        let replicas = roles
            .into_iter()
            .flat_map(|(role, count)| (0..count).map(move |number| Member::new(role, number)));
        let mut members: Vec<_> = replicas.collect();
        let peers: Vec<_> = members
            .iter()
            .map(|member| (member.role, member.address.clone()))
            .collect();
        for member in &mut members {
            member.flags.push(format!("--role={}", member.role));
            let needs: &[_] = match member.role {
                "store" => {
                    member.flags.push(format!(
                        "--database={}",
                        PostgresContainer::url(&member.line.to(&database).await)
                    ));
                    &[]
                }
                "gateway" => &["store", "approvals", "orchestrator"],
                _ => &["store"],
            };
            for (role, address) in peers.iter().filter(|(role, _)| needs.contains(role)) {
                member
                    .flags
                    .push(format!("--{role}=http://{}", member.line.to(address).await));
            }
        }
        Self::start(
            s,
            records,
            members,
            Storage::Postgres(Box::new(postgres.into()), database),
        )
        .await
    }

    pub async fn embedded(s: &Scenario, records: &Records) -> Self {
        let disk = Disk::mount(&s.folder.path().join("disk"));
        let mut member = Member::new("embedded", 0);
        member.flags.push(format!(
            "--database=sqlite://{}/chaos.db",
            disk.folder.display()
        ));
        Self::start(s, records, vec![member], Storage::Sqlite(disk)).await
    }

    async fn start(
        s: &Scenario,
        records: &Records,
        members: Vec<Member>,
        storage: Storage,
    ) -> Self {
        let folder = s.folder.path().to_owned();
        let config = s.config.clone().into();
        let cluster = Self {
            members,
            storage,
            records: records.clone(),
            folder,
            config,
            starts: Cell::new(0),
        };
        for member in &cluster.members {
            *member.server.lock().await = Some(cluster.launch(member).await);
        }
        cluster
    }

    /// Keeps trying, as a supervisor would: a store exits if its database is down or full when it
    /// starts.
    pub async fn launch(&self, member: &Member) -> Server {
        let file = self.folder.join(format!("{}.yaml", member.name));
        fs::write(&file, self.config.borrow().to_string()).unwrap();
        let launcher = if let Storage::Sqlite(disk) = &self.storage {
            disk.launcher()
        } else {
            Vec::new()
        };
        let attempt = async || {
            let mut command = command_under(
                &launcher,
                &self.folder,
                &[(NAME_VARIABLE.to_owned(), member.name.clone())],
            );
            command
                .args([
                    "serve",
                    "--listen=127.0.0.1:0",
                    "--max-commands=1",
                    &format!("--lease={LEASE:?}"),
                    "-c",
                ])
                .arg(&file)
                .args(&member.flags);
            let log = self.folder.join(format!(
                "{}-{}.log",
                member.name,
                self.starts.replace(self.starts.get() + 1)
            ));
            Server::try_start(command, &member.name, log).await.ok()
        };
        let server = until("a process to start", attempt).await;
        *member.address.lock().unwrap() = server.address.clone();
        server
    }

    /// Processes that start from now on have other instructions, and another definition of the
    /// gated tool.
    pub fn change_config(&self) {
        let mut config = self.config.borrow_mut();
        let revision = format!("Revision {}.", self.starts.get());
        config["tools"]["pay"]["description"] = revision.as_str().into();
        config["agents"]
            .as_object_mut()
            .unwrap()
            .values_mut()
            .for_each(|agent| agent["instructions"] = revision.as_str().into());
    }

    pub fn faults_at_once(&self) -> usize {
        self.members.len().min(2)
    }

    pub fn any_gateway(&self) -> String {
        let gateways: Vec<_> = self
            .members
            .iter()
            .filter(|member| matches!(member.role, "gateway" | "embedded"))
            .collect();
        format!(
            "http://{}",
            fastrand::choice(gateways).unwrap().address.lock().unwrap()
        )
    }

    /// Kills every process, and then looks for what they should have cleared away.
    pub async fn leftovers(&self) -> Vec<String> {
        for member in &self.members {
            member.server.lock().await.take();
        }
        let sql = "SELECT 'a task or lease is left of ' || run_id FROM tasks
            UNION ALL SELECT 'an approval is left: ' || id FROM approvals WHERE pending
            UNION ALL SELECT 'a run is unfinished: ' || id FROM runs WHERE state <> 4";
        match &self.storage {
            Storage::Postgres(_, address) => {
                let url = PostgresContainer::url(&address.lock().unwrap());
                sqlx::query_scalar(sql)
                    .fetch_all(&mut PgConnection::connect(&url).await.unwrap())
                    .await
                    .unwrap()
            }
            Storage::Sqlite(disk) => {
                for name in ["chaos.db", "chaos.db-wal"] {
                    fs::copy(disk.file(name), self.folder.join(name)).unwrap();
                }
                let mut copy = SqliteConnection::connect(&format!(
                    "sqlite://{}/chaos.db",
                    self.folder.display()
                ))
                .await
                .unwrap();
                let damage =
                    " UNION ALL SELECT * FROM pragma_integrity_check WHERE integrity_check <> 'ok'";
                sqlx::query_scalar(sqlx::AssertSqlSafe(sql.to_owned() + damage))
                    .fetch_all(&mut copy)
                    .await
                    .unwrap()
            }
        }
    }
}
