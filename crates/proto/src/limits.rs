//! How large a caller's request may be.

use crate::{Code, Failure};

/// The largest file, and the most that the files of one request or result may hold together.
pub const MAX_FILE_BYTES: usize = 32 << 20;
/// The most that a request may hold beside its files' bytes: gRPC's usual limit on a message.
pub const MAX_PLAIN_BYTES: usize = 4 << 20;
/// Room for both, with the files in base64.
pub const MAX_BYTES_WITH_FILES: usize = 48 << 20;

/// The error for a request that is over [`MAX_PLAIN_BYTES`] without its files.
pub fn too_large_without_files() -> Failure {
    Code::RequestTooLarge.because(format!(
        "the request is over the limit of {} MiB, apart from the `data` of its files",
        MAX_PLAIN_BYTES >> 20
    ))
}
