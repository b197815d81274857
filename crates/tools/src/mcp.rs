//! MCP servers. A server can keep state, so callers who must not mix each get an instance of their
//! own.

mod absence;
mod call;
mod connection;
mod form;
mod holding;
mod http;
mod opening;
mod pool;
mod requests;
mod result;
mod unicode;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use connection::Connection;
use holding::Holding;
use opening::{Greeting, Opening};
use pool::{Checkout, Pool};
use requests::Handler;
use retinue_agent::{ToolCall, ToolOutput};
use retinue_config::{Isolation, McpEndpoint, McpServer, Source};
use retinue_mesh::{Files, Store};
use retinue_model::{Principal, RunId, SessionId, Tenant, User};
use tokio::{
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::{
    CallContext, failed,
    fault::{Absence, Fault},
    listing::Asked,
    listing::{Listing, ListingCache},
};

pub(crate) struct Server {
    source: Arc<Source>,
    settings: Arc<McpServer>,
    holding: Holding,
    instances: Arc<Pool<InstanceKey, Instance>>,
    /// What an instance lists before its first call. It knows nothing of any caller then, so all
    /// can use this list.
    common_listing: ListingCache,
    /// Whether it has failed on `server/discover`, and then worked with `initialize` alone.
    needs_initialize_first: AtomicBool,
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
    User(Tenant, Principal, Option<User>),
    Session(Tenant, Principal, Option<User>, SessionId),
    /// A run without a session is one of its own.
    Run(RunId),
}

/// Who gets to see a list.
#[derive(PartialEq, Eq)]
enum Audience {
    Everybody,
    ItsUsers,
}

struct Instance {
    connection: Mutex<Option<Arc<Connection>>>,
    places: Arc<Semaphore>,
    was_called: AtomicBool,
    /// Once it has been called, its list may hold something of its caller's.
    own_listing: ListingCache,
}

/// A running instance, and a place among its calls.
pub(crate) struct Reservation {
    instance: Checkout<InstanceKey, Instance>,
    connection: Arc<Connection>,
    holding: Holding,
    _place: Option<OwnedSemaphorePermit>,
}

impl Server {
    pub fn new(source: Arc<Source>, settings: Arc<McpServer>, store: Store) -> Self {
        let idle_timeout =
            (settings.isolation != Isolation::Shared).then_some(settings.idle_timeout);
        let max_concurrent = settings.max_concurrent;
        let instances = Pool::new(settings.max_instances, idle_timeout, move || {
            Instance::new(max_concurrent)
        });
        Self {
            source,
            holding: Holding {
                at_most: settings.idle_timeout,
                store,
            },
            settings,
            instances,
            common_listing: ListingCache::default(),
            needs_initialize_first: AtomicBool::new(false),
        }
    }

    pub async fn tools(self: &Arc<Self>, context: &CallContext, sandboxed: bool) -> Listing {
        let key = self.key(context, sandboxed);
        if let Some(instance) = self
            .instances
            .get(&key)
            .filter(|instance| instance.was_called())
        {
            instance.own_listing.inherit(&self.common_listing);
            let ask = || {
                self.clone()
                    .list(key, Audience::ItsUsers, context.detached())
            };
            return instance.own_listing.get(&self.source, ask).await;
        }
        // A fresher list is not worth a wait, or another caller's state.
        if !self.instances.has_room_for(&key)
            && let Some(tools) = self.common_listing.last_tools()
        {
            return Ok(tools);
        }
        let ask = || {
            self.clone()
                .list(key, Audience::Everybody, context.detached())
        };
        self.common_listing.get(&self.source, ask).await
    }

    async fn list(
        self: Arc<Self>,
        key: InstanceKey,
        audience: Audience,
        context: CallContext,
    ) -> Asked {
        let instance = self.instances.acquire(&key).await;
        let connection = self.connect(&instance, &key, &context).await?;
        let listed = connection.list_tools(context.lease.permit().await).await;
        // Another run of the same caller may have called it meanwhile.
        if audience == Audience::Everybody && instance.was_called() {
            return Ok(None);
        }
        listed.map(Some)
    }

    /// Waits for the caller's instance to be running and to have a place. Only its start has a time
    /// limit.
    pub async fn reserve(
        &self,
        call: &ToolCall,
        context: &CallContext,
    ) -> Result<Reservation, Fault> {
        let key = self.key(context, call.sandboxed);
        let instance = self.instances.acquire(&key).await;
        let place = instance.places.clone().acquire_owned().await.ok();
        let connected = timeout(call.tool.timeout, self.connect(&instance, &key, context)).await;
        let late = |_| {
            Fault::away(
                format!("it did not start within {:?}", call.tool.timeout),
                Absence::Silent,
            )
        };
        let name = &self.source.name;
        let unavailable = |cause| failed(format!("MCP server `{name}` is not available: {cause}"));
        let connection = connected
            .map_err(late)
            .flatten()
            .map_err(|fault| fault.map(unavailable))?;
        Ok(Reservation {
            instance,
            connection,
            holding: self.holding.clone(),
            _place: place,
        })
    }

    /// Starts or reaches the server, again if it has gone since.
    async fn connect(
        &self,
        instance: &Instance,
        key: &InstanceKey,
        context: &CallContext,
    ) -> Result<Arc<Connection>, Fault<String>> {
        let mut current = instance.connection.lock().await;
        current.take_if(|connection| !connection.is_usable());
        if let Some(connection) = &*current {
            return Ok(connection.clone());
        }
        let connection = self.open(instance, key, context).await?;
        Ok(current.insert(Arc::new(connection)).clone())
    }

    /// Some older servers exit, or fail a request, at any first message but `initialize`.
    async fn open(
        &self,
        instance: &Instance,
        key: &InstanceKey,
        context: &CallContext,
    ) -> Result<Connection, Fault<String>> {
        let endpoint = &self.settings.endpoint;
        let open = async |greeting| {
            let handler = Handler {
                requests: Arc::default(),
                listing: instance.own_listing.clone(),
                has_many_callers: key.users == Users::All,
            };
            let opening = Opening {
                handler,
                greeting,
                sandboxed: key.sandboxed,
            };
            opening.open(endpoint, context.lease.permit().await).await
        };
        if !self.needs_initialize_first.load(Ordering::Relaxed) {
            match open(Greeting::Discover).await {
                Err(fault)
                    if fault.absence.is_none() || matches!(endpoint, McpEndpoint::Stdio(_)) => {}
                opened => return opened,
            }
        }
        let opened = open(Greeting::Initialize).await;
        self.needs_initialize_first
            .store(opened.is_ok(), Ordering::Relaxed);
        opened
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
            (Isolation::User, _) => Users::User(tenant, principal, run.user.clone()),
            (Isolation::Session, Some(session)) => {
                Users::Session(tenant, principal, run.user.clone(), session.id.clone())
            }
            (Isolation::Session, None) => Users::Run(run.id.clone()),
        };
        InstanceKey { users, sandboxed }
    }
}

impl Instance {
    fn new(max_concurrent: usize) -> Self {
        Self {
            connection: Mutex::default(),
            places: Arc::new(Semaphore::new(max_concurrent)),
            was_called: AtomicBool::new(false),
            own_listing: ListingCache::default(),
        }
    }

    fn was_called(&self) -> bool {
        self.was_called.load(Ordering::SeqCst)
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
        files: &Files,
    ) -> Result<ToolOutput, Fault> {
        self.instance.was_called.store(true, Ordering::SeqCst);
        let call = call::Call {
            connection: &self.connection,
            server,
            name,
            call,
            context,
            holding: &self.holding,
            files,
        };
        let output = Box::pin(call.run()).await;
        // Its notice of a change may come after the result, or on a stream that nobody has opened.
        if self.connection.has_changing_tools {
            self.instance.own_listing.expire();
        }
        output
    }
}
