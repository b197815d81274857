//! The public contract as proto3 JSON.

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, DynamicMessage, ServiceDescriptor};
use serde_json::Value;

static DESCRIPTORS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(crate::PUBLIC_DESCRIPTORS).expect("compiled with this program")
});

/// The services that the gateway serves. The other public one is served by users.
pub fn served() -> impl Iterator<Item = ServiceDescriptor> {
    DESCRIPTORS
        .services()
        .filter(|service| service.name() != "ExtensionService")
}

/// A public message as JSON.
pub fn to_value<M: prost::Name>(message: &M) -> Value {
    serde_json::to_value(to_dynamic(message)).unwrap_or_default()
}

/// `None` if it is not a public message.
pub(crate) fn to_dynamic<M: prost::Name>(message: &M) -> Option<DynamicMessage> {
    let descriptor = DESCRIPTORS.get_message_by_name(&M::full_name())?;
    DynamicMessage::decode(descriptor, &*message.encode_to_vec()).ok()
}

/// The reverse of [`to_value`].
pub fn from_value<M: prost::Name + Default>(value: Value) -> Result<M, String> {
    let descriptor = DESCRIPTORS.get_message_by_name(&M::full_name());
    let dynamic =
        DynamicMessage::deserialize(descriptor.ok_or("it is not a public message")?, value);
    let dynamic = dynamic.map_err(|error| error.to_string())?;
    dynamic.transcode_to().map_err(|error| error.to_string())
}
