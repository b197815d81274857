//! A bounded set of instances by key, of which idle ones make room for others.

use std::{
    collections::HashMap,
    hash::Hash,
    ops::Deref,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use retinue_mesh::lock;
use tokio::{sync::Notify, time::Instant};

pub(super) struct Pool<K, T> {
    entries: Mutex<HashMap<K, Entry<T>>>,
    capacity: usize,
    create: Box<dyn Fn() -> T + Send + Sync>,
    returned: Notify,
}

struct Entry<T> {
    instance: Arc<T>,
    users: usize,
    last_used: Instant,
}

/// An instance that is in use, and so stays in the pool.
pub(super) struct Checkout<K: Eq + Hash, T> {
    pool: Arc<Pool<K, T>>,
    key: K,
    instance: Arc<T>,
}

impl<K: Clone + Eq + Hash + Send + 'static, T: Send + Sync + 'static> Pool<K, T> {
    /// An instance is dropped once nobody has used it for `idle_timeout`; with `None`, only to make
    /// room.
    pub fn new(
        capacity: usize,
        idle_timeout: Option<Duration>,
        create: impl Fn() -> T + Send + Sync + 'static,
    ) -> Arc<Self> {
        let pool = Arc::new(Self {
            entries: Mutex::default(),
            capacity,
            create: Box::new(create),
            returned: Notify::new(),
        });
        if let Some(idle_timeout) = idle_timeout {
            tokio::spawn(Self::drop_idle(Arc::downgrade(&pool), idle_timeout));
        }
        pool
    }

    /// The key's instance, if it has one.
    pub fn get(self: &Arc<Self>, key: &K) -> Option<Checkout<K, T>> {
        lock(&self.entries)
            .get_mut(key)
            .map(|entry| self.check_out(key, entry))
    }

    /// Whether the key could have an instance without waiting, and without another's being dropped.
    pub fn has_room_for(&self, key: &K) -> bool {
        let entries = lock(&self.entries);
        entries.len() < self.capacity || entries.contains_key(key)
    }

    /// The key's instance, or a new one. It waits while the pool is full of instances that are in
    /// use.
    pub async fn acquire(self: &Arc<Self>, key: &K) -> Checkout<K, T> {
        loop {
            let returned = self.returned.notified();
            if let Some(checkout) = self.try_acquire(key) {
                return checkout;
            }
            returned.await;
        }
    }

    fn try_acquire(self: &Arc<Self>, key: &K) -> Option<Checkout<K, T>> {
        let mut entries = lock(&self.entries);
        if !entries.contains_key(key) && entries.len() >= self.capacity {
            let idle = entries.iter().filter(|(_, entry)| entry.users == 0);
            let longest_idle = idle.min_by_key(|(_, entry)| entry.last_used)?.0.clone();
            entries.remove(&longest_idle);
        }
        let new = || Entry {
            instance: Arc::new((self.create)()),
            users: 0,
            last_used: Instant::now(),
        };
        Some(self.check_out(key, entries.entry(key.clone()).or_insert_with(new)))
    }

    fn check_out(self: &Arc<Self>, key: &K, entry: &mut Entry<T>) -> Checkout<K, T> {
        entry.users += 1;
        Checkout {
            pool: self.clone(),
            key: key.clone(),
            instance: entry.instance.clone(),
        }
    }

    async fn drop_idle(pool: Weak<Self>, idle_timeout: Duration) {
        loop {
            tokio::time::sleep((idle_timeout / 4).max(Duration::from_millis(50))).await;
            let Some(pool) = pool.upgrade() else { return };
            lock(&pool.entries)
                .retain(|_, entry| entry.users > 0 || entry.last_used.elapsed() < idle_timeout);
        }
    }
}

impl<K: Eq + Hash, T> Deref for Checkout<K, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.instance
    }
}

impl<K: Eq + Hash, T> Drop for Checkout<K, T> {
    fn drop(&mut self) {
        if let Some(entry) = lock(&self.pool.entries).get_mut(&self.key) {
            entry.users -= 1;
            entry.last_used = Instant::now();
        }
        self.pool.returned.notify_waiters();
    }
}
