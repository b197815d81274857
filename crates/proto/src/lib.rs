//! The generated contracts, and the few rules that every reader of them must share.

mod access;
#[cfg(feature = "grpc")]
pub mod codec;
mod describe;
pub mod exact;
mod failure;
mod fit;
pub mod ids;
mod image;
pub mod json;
pub mod limits;
mod names;
mod outline;
pub mod page;
#[cfg(feature = "grpc")]
mod status;
pub mod time;

#[allow(missing_docs, clippy::large_enum_variant, reason = "generated")]
mod generated {
    pub mod v1 {
        include!(concat!(env!("OUT_DIR"), "/retinue.v1.rs"));
    }

    pub mod mesh {
        pub mod v1 {
            include!(concat!(env!("OUT_DIR"), "/retinue.mesh.v1.rs"));
        }
    }
}

pub use access::{ALL_ROLES, LOCAL_PRINCIPAL};
pub use failure::{Code, Failure};
pub use fit::WHOLE_EVENTS;
pub use generated::{mesh::v1 as mesh, v1 as api};

/// The version of all that is stored. Raise it with any change that an older process would misread
/// or drop.
pub const FORMAT: u32 = 4;

/// Descriptors of the public contract, for reflection and JSON.
pub const PUBLIC_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.bin"));

/// Descriptors of both contracts, for reflection on the ports between services.
pub const MESH_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/mesh.bin"));
