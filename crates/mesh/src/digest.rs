//! Hashing.

use aws_lc_rs::digest;

/// The SHA-256 of some bytes.
pub fn sha256_hex(data: &[u8]) -> String {
    hex::encode(digest::digest(&digest::SHA256, data))
}
