//! The one place where error codes meet gRPC status.

use std::collections::HashMap;

use tonic::Status;
use tonic_types::{ErrorDetails, StatusExt};

use crate::{Code, Failure};

const DOMAIN: &str = "retinue";

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        let details = ErrorDetails::with_error_info(failure.code.name(), DOMAIN, HashMap::new());
        Self::with_error_details(failure.code.grpc(), failure.message, details)
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let ours = status
            .get_details_error_info()
            .and_then(|info| Code::from_name(&info.reason));
        // A status without our details comes from the transport.
        let code = ours.unwrap_or(match status.code() {
            tonic::Code::OutOfRange => Code::RequestTooLarge,
            tonic::Code::Unimplemented => Code::RouteNotFound,
            _ => Code::Unavailable,
        });
        code.because(status.message())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_survives_grpc() {
        for code in Code::ALL {
            let failure = code.because("the cause");
            assert_eq!(Failure::from(Status::from(failure.clone())), failure);
        }
    }
}
