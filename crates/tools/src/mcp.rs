//! MCP servers. A server can keep state, so callers who must not mix each get an instance of their
//! own.

mod connection;
mod pool;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use connection::Connection;
use pool::{Checkout, Pool};
use retinue_agent::ToolCall;
use retinue_config::{Isolation, Listed, McpEndpoint, McpServer, Source};
use retinue_mesh::Permit;
use retinue_model::{Failure, Principal, RunId, SessionId, Tenant};
use tokio::{
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::{
    CallContext, failed,
    listing::{Listing, ListingCache},
};

const MAX_CALLS_PER_INSTANCE: usize = 256;

pub(crate) struct Server {
    source: Arc<Source>,
    settings: Arc<McpServer>,
    instances: Arc<Pool<InstanceKey, Instance>>,
    /// What an instance lists before its first call. It knows nothing of any caller then, so all
    /// can use this list.
    common_listing: Mutex<ListingCache>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct InstanceKey {
    users: Users,
    sandboxed: bool,
}

/// The callers who share an instance.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Users {
    All,
    Principal(Tenant, Principal),
    Session(Tenant, Principal, SessionId),
    /// A run without a session is one of its own.
    Run(RunId),
}

struct Instance {
    connection: Mutex<Option<Arc<Connection>>>,
    places: Arc<Semaphore>,
    was_called: AtomicBool,
    /// Once it has been called, its list may hold something of its caller's.
    own_listing: Mutex<ListingCache>,
}

/// A running instance, and a place among its calls.
pub(crate) struct Reservation {
    instance: Checkout<InstanceKey, Instance>,
    connection: Arc<Connection>,
    _place: Option<OwnedSemaphorePermit>,
}

impl Server {
    pub fn new(source: Arc<Source>, settings: Arc<McpServer>) -> Self {
        let idle_timeout =
            (settings.isolation != Isolation::Shared).then_some(settings.idle_timeout);
        let instances = Pool::new(settings.max_instances, idle_timeout);
        Self {
            source,
            settings,
            instances,
            common_listing: Mutex::default(),
        }
    }

    pub async fn tools(&self, context: &CallContext, sandboxed: bool) -> Listing {
        let key = self.key(context, sandboxed);
        let called_instance = || {
            self.instances
                .get(&key)
                .filter(|instance| instance.was_called())
        };
        if let Some(instance) = called_instance() {
            return self.own_tools(&instance, &key, context).await;
        }
        let mut common = self.common_listing.lock().await;
        // A fresher list is not worth a wait, or another caller's state.
        if let Some(tools) = common
            .last_tools()
            .filter(|_| !self.instances.has_room_for(&key))
        {
            return Ok(tools);
        }
        let mut refreshed = common.clone();
        let mut asked = None;
        let list = async {
            let instance = asked.insert(self.instances.acquire(&key).await);
            self.list(instance, &key, context).await
        };
        let listing = refreshed.get(&self.source, list).await;
        // Another run of the same caller may have called it meanwhile.
        if asked.is_none_or(|instance| !instance.was_called()) {
            *common = refreshed;
        }
        listing
    }

    async fn own_tools(
        &self,
        instance: &Instance,
        key: &InstanceKey,
        context: &CallContext,
    ) -> Listing {
        let mut own = instance.own_listing.lock().await;
        if own.is_empty()
            && let Ok(common) = self.common_listing.try_lock()
        {
            *own = common.clone();
        }
        own.get(&self.source, self.list(instance, key, context))
            .await
    }

    async fn list(
        &self,
        instance: &Instance,
        key: &InstanceKey,
        context: &CallContext,
    ) -> Result<Vec<Listed>, String> {
        let connection = self.connect(instance, key, context).await?;
        connection.list_tools(context.lease.permit().await).await
    }

    /// Waits for the caller's instance to be running and to have a place. Only its start has a time
    /// limit.
    pub async fn reserve(
        &self,
        call: &ToolCall,
        context: &CallContext,
    ) -> Result<Reservation, Failure> {
        let key = self.key(context, call.sandboxed);
        let instance = self.instances.acquire(&key).await;
        let place = instance.places.clone().acquire_owned().await.ok();
        let connected = timeout(call.tool.timeout, self.connect(&instance, &key, context)).await;
        let connection = connected
            .unwrap_or_else(|_| Err(format!("it did not start within {:?}", call.tool.timeout)))
            .map_err(|cause| {
                failed(format!(
                    "MCP server `{}` is not available: {cause}",
                    self.source.name
                ))
            })?;
        Ok(Reservation {
            instance,
            connection,
            _place: place,
        })
    }

    /// Starts or reaches the server, again if it has gone since.
    async fn connect(
        &self,
        instance: &Instance,
        key: &InstanceKey,
        context: &CallContext,
    ) -> Result<Arc<Connection>, String> {
        let mut current = instance.connection.lock().await;
        current.take_if(|connection| !connection.is_usable());
        if let Some(connection) = &*current {
            return Ok(connection.clone());
        }
        let permit = context.lease.permit().await;
        let connection = Connection::open(&self.settings.endpoint, key.sandboxed, permit).await?;
        Ok(current.insert(Arc::new(connection)).clone())
    }

    fn key(&self, context: &CallContext, sandboxed: bool) -> InstanceKey {
        let sandboxed = match &self.settings.endpoint {
            McpEndpoint::Stdio(command) => sandboxed || command.sandbox,
            McpEndpoint::Http(_) => false,
        };
        let run = &context.run;
        let tenant = run.caller.tenant.clone();
        let principal = run.caller.principal.clone();
        let users = match (self.settings.isolation, &run.session) {
            (Isolation::Shared, _) => Users::All,
            (Isolation::Principal, _) => Users::Principal(tenant, principal),
            (Isolation::Session, Some(session)) => {
                Users::Session(tenant, principal, session.id.clone())
            }
            (Isolation::Session, None) => Users::Run(run.id.clone()),
        };
        InstanceKey { users, sandboxed }
    }
}

impl Instance {
    fn was_called(&self) -> bool {
        self.was_called.load(Ordering::SeqCst)
    }
}

impl Default for Instance {
    fn default() -> Self {
        Self {
            connection: Mutex::default(),
            places: Arc::new(Semaphore::new(MAX_CALLS_PER_INSTANCE)),
            was_called: AtomicBool::new(false),
            own_listing: Mutex::default(),
        }
    }
}

impl Reservation {
    /// `server` is its name in the configuration, and `name` its own for the tool.
    pub async fn call(
        &self,
        server: &str,
        name: &str,
        call: &ToolCall,
        context: &CallContext,
        permit: Permit,
    ) -> Result<String, Failure> {
        self.instance.was_called.store(true, Ordering::SeqCst);
        self.connection
            .call_tool(server, name, call, context, permit)
            .await
            .map_err(failed)
    }
}
