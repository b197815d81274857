//! A database of its own for each test, on the server at `RETINUE_TEST_DATABASE` or else in a
//! container.

use std::{
    env,
    sync::{Arc, Mutex, Weak, mpsc},
    thread::{self, JoinHandle},
};

use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};
use testcontainers::{
    ContainerAsync, GenericImage, ImageExt, bollard::models::PortBinding, runners::AsyncRunner,
};
use url::Url;

use super::until;

/// Shared by the tests that are running, and removed with the last of them.
static CONTAINER: Mutex<Weak<Server>> = Mutex::new(Weak::new());

pub struct Postgres {
    pub url: String,
    name: String,
    server: Arc<Server>,
}

struct Server {
    url: Url,
    container: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Postgres {
    pub async fn create() -> Self {
        let server = match env::var("RETINUE_TEST_DATABASE") {
            Ok(url) => Arc::new(Server {
                url: url.parse().expect("RETINUE_TEST_DATABASE is a URL"),
                container: None,
            }),
            Err(_) => Server::shared_container(),
        };
        let name = format!("retinue_test_{:x}", fastrand::u64(..));
        let mut admin = until("PostgreSQL", async || {
            PgConnection::connect(server.url.as_str()).await.ok()
        })
        .await;
        admin
            .execute(AssertSqlSafe(format!("CREATE DATABASE {name}")))
            .await
            .unwrap();
        let mut url = server.url.clone();
        url.set_path(&name);
        Self {
            url: url.into(),
            name,
            server,
        }
    }

    pub async fn connect(&self) -> PgConnection {
        PgConnection::connect(&self.url).await.unwrap()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // It goes with its container. A drop waits for every login under way, even one on this very
        // thread.
        if self.server.container.is_some() {
            return;
        }
        let remove = async {
            let mut admin = PgConnection::connect(self.server.url.as_str()).await?;
            admin
                .execute(AssertSqlSafe(format!(
                    "DROP DATABASE {} WITH (FORCE)",
                    self.name
                )))
                .await
        };
        thread::scope(|scope| drop(scope.spawn(|| block_on(remove))));
    }
}

impl Server {
    fn shared_container() -> Arc<Self> {
        let mut shared = CONTAINER
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner());
        let server = shared
            .upgrade()
            .unwrap_or_else(|| Arc::new(Self::start_container()));
        *shared = Arc::downgrade(&server);
        server
    }

    /// On a thread of its own, because it outlives the runtime of the test that starts it.
    fn start_container() -> Self {
        let (ready, address) = mpsc::channel();
        let (stop, stopped) = mpsc::channel::<()>();
        let keeper = thread::spawn(move || {
            block_on(async {
                let container = PostgresContainer::start().await;
                ready.send(container.address().await).unwrap();
                stopped.recv().ok();
                container.0.rm().await.unwrap();
            });
        });
        let url = PostgresContainer::url(&address.recv().expect("a container"));
        Self {
            url: url.parse().unwrap(),
            container: Some((stop, keeper)),
        }
    }
}

pub struct PostgresContainer(ContainerAsync<GenericImage>);

impl PostgresContainer {
    pub async fn start() -> Self {
        let image =
            env::var("RETINUE_TEST_POSTGRES_IMAGE").unwrap_or("postgres:17-alpine".to_owned());
        let (name, tag) = image.rsplit_once(':').unwrap_or((&image, "latest"));
        let on_loopback = PortBinding {
            host_ip: Some("127.0.0.1".to_owned()),
            host_port: None,
        };
        let container = GenericImage::new(name, tag)
            .with_env_var("POSTGRES_PASSWORD", "retinue")
            .with_host_config_modifier(move |host| {
                host.publish_all_ports = Some(false);
                host.port_bindings =
                    Some([("5432/tcp".to_owned(), Some(vec![on_loopback.clone()]))].into());
            });
        Self(container.start().await.unwrap_or_else(|error| {
            panic!(
                "Docker cannot start {image}; set RETINUE_TEST_POSTGRES_IMAGE to an image \
                that it can get: {error}"
            )
        }))
    }

    pub fn url(address: &str) -> String {
        format!("postgres://postgres:retinue@{address}/postgres")
    }

    pub async fn address(&self) -> String {
        format!(
            "127.0.0.1:{}",
            self.0.get_host_port_ipv4(5432).await.unwrap()
        )
    }

    pub async fn stop(&self, signal: &str) {
        self.docker(&["kill", "--signal", signal]).await;
        self.docker(&["wait"]).await;
    }

    /// Returns its new address.
    pub async fn start_again(&self) -> String {
        self.0.start().await.unwrap();
        let address = self.address().await;
        until("PostgreSQL", async || {
            PgConnection::connect(&Self::url(&address)).await.ok()
        })
        .await;
        address
    }

    async fn docker(&self, words: &[&str]) {
        let output = tokio::process::Command::new("docker")
            .args(words)
            .arg(self.0.id())
            .output()
            .await
            .unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, keeper)) = self.container.take() {
            drop(stop);
            keeper.join().ok();
        }
    }
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(work)
}
