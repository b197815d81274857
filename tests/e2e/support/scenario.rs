//! A configuration, the processes that serve it, and a client for them.

use std::{fs, ops::Deref, process::Command};

use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection, SqliteConnection};
use tempfile::TempDir;

use super::{
    Address, Answer, Asked, Finished, Hit, Line, Postgres, Reply, World, items,
    process::{self, Server},
    text, until,
};

/// Define agents and tools, then talk to them. The product starts at the first request.
pub struct Scenario {
    /// First, so that they die before their folder and database go.
    pub servers: Vec<Server>,
    pub config: Value,
    pub env: Vec<(String, String)>,
    /// Given to every `retinue serve`.
    pub flags: Vec<&'static str>,
    pub lease: &'static str,
    /// Whether each service is a process of its own.
    pub mesh: bool,
    pub session: String,
    pub headers: Vec<(&'static str, String)>,
    pub folder: TempDir,
    pub postgres: Option<Postgres>,
    world: World,
    pub client: reqwest::Client,
}

impl Deref for Scenario {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Scenario {
    pub async fn embedded() -> Self {
        Self {
            servers: Vec::new(),
            config: json!({}),
            env: Vec::new(),
            flags: Vec::new(),
            lease: "3s",
            mesh: false,
            session: "s1".to_owned(),
            headers: Vec::new(),
            folder: TempDir::new().unwrap(),
            postgres: None,
            world: World::start().await,
            client: reqwest::Client::builder()
                .no_proxy()
                .tls_certs_only([])
                .build()
                .unwrap(),
        }
    }

    pub async fn on_postgres() -> Self {
        let mut scenario = Self::embedded().await;
        scenario.postgres = Some(Postgres::create().await);
        scenario.mesh = true;
        scenario
    }

    /// An agent whose model is `model`, on a provider of the same name.
    pub fn agent(
        &mut self,
        name: &str,
        mut options: Value,
        model: impl Fn(&Asked) -> Answer + Send + Sync + 'static,
    ) {
        self.config["providers"][name] =
            json!({ "api": "openai-chat", "base_url": self.serve_model(name, model) });
        options["model"] = format!("{name}/m").into();
        options["description"] = format!("About {name}").into();
        options["instructions"] = format!("You are {name}.").into();
        self.config["agents"][name] = options;
    }

    /// An `http` tool that answers "<name> ok".
    pub fn tool(&mut self, name: &str, options: Value) {
        let answer = Answer::plain(format!("{name} ok"));
        self.tool_with(name, options, move |_| answer.clone());
    }

    pub fn tool_with(
        &mut self,
        name: &str,
        mut options: Value,
        handler: impl Fn(&Hit) -> Answer + Send + Sync + 'static,
    ) {
        options["http"]["url"] = self.serve(name, handler).into();
        self.config["tools"][name] = options;
    }

    /// An API key for the principal `name`, to be used with [`Scenario::call_as`].
    pub fn key(&mut self, name: &str, mut options: Value) {
        options["key_env"] = format!("KEY_{name}").into();
        self.config["auth"]["api_keys"][name] = options;
        self.set_env(&format!("KEY_{name}"), format!("key-of-{name}"));
    }

    /// Makes the requests that follow with the key `name`.
    pub fn call_as(&mut self, name: &str) -> &mut Self {
        self.headers = vec![("authorization", format!("Bearer key-of-{name}"))];
        self
    }

    /// Runs `lead` until it is done or paused, with more fields for the request.
    pub async fn run(&mut self, input: &str, mut fields: Value) -> Value {
        fields["input"] = input.into();
        if fields["agent"].is_null() {
            fields["agent"] = "lead".into();
        }
        self.rpc("RunService/Run", fields).await["run"].take()
    }

    pub fn set_env(&mut self, name: &str, value: impl ToString) {
        self.env.push((name.to_owned(), value.to_string()));
    }

    #[track_caller]
    pub fn last(&self, agent: &str) -> Asked {
        self.asked(agent)
            .pop()
            .unwrap_or_else(|| panic!("{agent} was never asked"))
    }

    /// The arguments of each call that a tool got.
    pub fn arguments(&self, tool: &str) -> Value {
        self.hits(tool).into_iter().map(|hit| hit.body).collect()
    }

    pub fn database(&self) -> String {
        self.postgres.as_ref().map_or_else(
            || format!("sqlite://{}/test.db", self.folder.path().display()),
            |postgres| postgres.url.clone(),
        )
    }

    pub fn command(&self, words: &[&str]) -> Command {
        fs::write(
            self.folder.path().join("retinue.yaml"),
            format!("{:#}", self.config),
        )
        .unwrap();
        let mut command = process::command(self.folder.path(), &self.env);
        command.args(words);
        command
    }

    pub async fn cli(&self, words: &[&str], stdin: &str) -> Finished {
        Finished::wait(Finished::spawn(self.command(words)), stdin).await
    }

    /// Starts one more process, knowing those that run. The empty role is all five.
    pub async fn add_at(&mut self, role: &str, address: &str) {
        let mut command = self.command(&["serve", "--listen", address, "--lease", self.lease]);
        command.args(&self.flags);
        if !role.is_empty() {
            command.args(["--role", role]);
        }
        if matches!(role, "" | "store") {
            command.args(["--database", &self.database()]);
        }
        for peer in self
            .servers
            .iter()
            .filter(|peer| matches!(peer.role.as_str(), "store" | "orchestrator" | "approvals"))
        {
            command.args([format!("--{}", peer.role), peer.url()]);
        }
        let log = self
            .folder
            .path()
            .join(format!("{role}-{:x}.log", fastrand::u32(..)));
        self.servers.push(Server::start(command, role, log).await);
    }

    pub async fn add(&mut self, role: &str) {
        self.add_at(role, "127.0.0.1:0").await;
    }

    /// Starts a mesh whose worker reaches the store over the returned line.
    pub async fn start_with_worker_on_a_line(&mut self) -> Line {
        for role in ["store", "approvals", "orchestrator", "gateway"] {
            self.add(role).await;
        }
        let line = Line::new();
        let store = self.take("store");
        let relayed = line.to(&Address::new(store.address.clone().into())).await;
        self.set_env("RETINUE_STORE", format!("http://{relayed}"));
        self.add("worker").await;
        self.env.pop();
        self.servers.insert(0, store);
        line
    }

    /// The public URL.
    pub async fn start(&mut self) -> String {
        if self.servers.is_empty() {
            for role in if self.mesh {
                &["store", "approvals", "orchestrator", "worker", "gateway"][..]
            } else {
                &[""]
            } {
                self.add(role).await;
            }
        }
        self.servers
            .iter()
            .rfind(|server| matches!(server.role.as_str(), "" | "gateway"))
            .unwrap()
            .url()
    }

    /// Takes the oldest process of a role out of the scenario. Dropping it sends SIGKILL.
    pub fn take(&mut self, role: &str) -> Server {
        self.servers.remove(
            self.servers
                .iter()
                .position(|server| server.role == role)
                .unwrap(),
        )
    }

    /// SIGKILL for every process, the store last so that it is not missed. The next request starts
    /// them again.
    pub fn crash(&mut self) {
        while self.servers.pop().is_some() {}
    }

    pub async fn request(
        &mut self,
        method: reqwest::Method,
        path: &str,
    ) -> reqwest::RequestBuilder {
        let url = self.start().await + path;
        self.headers.iter().fold(
            self.client.request(method, url),
            |request, (name, value)| request.header(*name, value),
        )
    }

    /// Sends a POST and leaves its response open.
    pub async fn open(&mut self, path: &str, body: Value) -> reqwest::Response {
        let request = self
            .request(reqwest::Method::POST, path)
            .await
            .header("content-type", "application/json");
        tokio::time::timeout(super::PATIENCE, request.body(body.to_string()).send())
            .await
            .expect("a response")
            .unwrap()
    }

    pub async fn post(&mut self, path: &str, body: Value) -> Reply {
        Reply::read(self.open(path, body).await).await
    }

    pub async fn get(&mut self, path: &str) -> Reply {
        Reply::read(
            self.request(reqwest::Method::GET, path)
                .await
                .send()
                .await
                .unwrap(),
        )
        .await
    }

    pub async fn try_rpc(&mut self, method: &str, body: Value) -> Reply {
        self.post(&format!("/retinue.v1.{method}"), body).await
    }

    pub async fn rpc(&mut self, method: &str, body: Value) -> Value {
        let reply = self.try_rpc(method, body).await;
        assert_eq!(reply.status, 200, "{method}: {}", reply.body);
        reply.json
    }

    pub async fn open_chat(&mut self, input: &str) -> reqwest::Response {
        self.open(
            "/agents/lead/chat",
            json!({ "sessionId": self.session, "input": input }),
        )
        .await
    }

    pub async fn chat(&mut self, input: &str) -> Reply {
        Reply::read(self.open_chat(input).await).await
    }

    pub async fn decide(&mut self, approval: &Value, decision: Value) -> Reply {
        self.post(
            &format!(
                "/agents/lead/chat/{}/approvals/{}",
                self.session,
                text(&approval["approvalId"])
            ),
            decision,
        )
        .await
    }

    pub async fn approve(&mut self, approval: &Value) -> Reply {
        self.decide(approval, json!({ "approved": true })).await
    }

    /// Starts a run of `lead` in the session, and returns its id.
    pub async fn start_run(&mut self, input: &str) -> String {
        let started = self
            .rpc(
                "RunService/StartRun",
                json!({ "agent": "lead", "input": input, "sessionId": self.session }),
            )
            .await;
        text(&started["run"]["id"]).to_owned()
    }

    pub async fn get_run(&mut self, id: &str) -> Value {
        self.rpc("RunService/GetRun", json!({ "runId": id })).await["run"].take()
    }

    /// Every stored event of a run, once it is done.
    pub async fn events(&mut self, id: &str) -> Vec<Value> {
        let events = self
            .try_rpc("RunService/WatchRun", json!({ "runId": id }))
            .await
            .events;
        events
            .into_iter()
            .map(|mut next| next["event"].take())
            .filter(|event| !event["number"].is_null())
            .collect()
    }

    pub async fn finished(&mut self, id: &str) -> Value {
        self.events(id).await.pop().unwrap()["runDone"].take()
    }

    pub async fn inbox(&mut self) -> Vec<Value> {
        items(&self.rpc("ApprovalService/ListApprovals", json!({})).await["approvals"]).to_vec()
    }

    pub async fn next_approval(&mut self) -> Value {
        until("an approval", async || self.inbox().await.pop()).await
    }

    /// The one value that a query of the database gives. On SQLite, nothing else may be running.
    pub async fn read_row(&self, sql: &str) -> Vec<u8> {
        let sql = AssertSqlSafe(sql.to_owned());
        match &self.postgres {
            Some(postgres) => sqlx::query_scalar(sql)
                .fetch_one(&mut postgres.connect().await)
                .await
                .unwrap(),
            None => sqlx::query_scalar(sql)
                .fetch_one(&mut self.sqlite().await)
                .await
                .unwrap(),
        }
    }

    /// The same for a number.
    pub async fn read_number(&self, sql: &str) -> i64 {
        let sql = AssertSqlSafe(sql.to_owned());
        let number = match &self.postgres {
            Some(postgres) => {
                sqlx::query_scalar(sql)
                    .fetch_one(&mut postgres.connect().await)
                    .await
            }
            None => {
                sqlx::query_scalar(sql)
                    .fetch_one(&mut self.sqlite().await)
                    .await
            }
        };
        number.unwrap()
    }

    /// Runs a statement whose `$1` is `data`, and which must change something.
    pub async fn write_row(&self, sql: &str, data: &[u8]) {
        let sql = AssertSqlSafe(sql.to_owned());
        let changed = match &self.postgres {
            Some(postgres) => sqlx::query(sql)
                .bind(data)
                .execute(&mut postgres.connect().await)
                .await
                .unwrap()
                .rows_affected(),
            None => sqlx::query(sql)
                .bind(data)
                .execute(&mut self.sqlite().await)
                .await
                .unwrap()
                .rows_affected(),
        };
        assert!(changed > 0);
    }

    async fn sqlite(&self) -> SqliteConnection {
        SqliteConnection::connect(&self.database()).await.unwrap()
    }

    /// All that the product has stored or logged.
    pub async fn everything_written(&mut self) -> String {
        let mut bytes = Vec::new();
        if let Some(postgres) = &self.postgres {
            let tables = [
                "runs",
                "tasks",
                "log",
                "approvals",
                "deliveries",
                "memories",
                "erased_runs",
                "files",
            ];
            let rows = AssertSqlSafe(
                tables
                    .map(|table| format!("SELECT data FROM {table}"))
                    .join(" UNION ALL "),
            );
            bytes = sqlx::query_scalar::<_, Vec<u8>>(rows)
                .fetch_all(&mut postgres.connect().await)
                .await
                .unwrap()
                .concat();
        }
        for file in fs::read_dir(self.folder.path()).unwrap() {
            bytes.extend(fs::read(file.unwrap().path()).unwrap_or_default());
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Scenario {
    fn drop(&mut self) {
        self.crash();
        assert!(
            std::thread::panicking() || self.faults().is_empty(),
            "invalid model requests: {:?}",
            self.faults()
        );
    }
}
