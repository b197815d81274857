//! Stands in for the crate of this name, which only sqlx uses.
//!
//! sqlx trusts every public authority beside the one in `sslrootcert`, and has no setting against
//! that. Under `sslmode=verify-ca`, anybody's certificate would then pass. With this list empty,
//! it trusts only what the store gives it.

/// No authority at all.
pub const TLS_SERVER_ROOTS: &[rustls_pki_types::TrustAnchor<'static>] = &[];
