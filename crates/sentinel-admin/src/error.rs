//! Converts every error on the admin port into a response of the form `{"error": CODE, "message": TEXT}`.

use std::fmt::Display;

use axum::{
    Json,
    extract::rejection::{JsonRejection, PathRejection, QueryRejection},
    response::{IntoResponse, Response},
};
use http::{HeaderValue, StatusCode, header::WWW_AUTHENTICATE};
use sentinel_config::ConfigError;
use sentinel_ledger::LedgerError;
use sentinel_project::{ProjectError, plan::PlanError};
use sentinel_proxy::gate::approvals::ApprovalError;
use serde_json::json;

/// An error response. `code` is stable, and `message` is for people.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct AdminApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl AdminApiError {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, message: message.to_string() }
    }

    pub(crate) fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid", message)
    }

    pub(crate) fn unauthorized(message: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "unauthorized", message)
    }

    pub(crate) fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    pub(crate) fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "failed", message)
    }
}

impl IntoResponse for AdminApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(json!({ "error": self.code, "message": self.message }))).into_response();
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

impl From<LedgerError> for AdminApiError {
    fn from(error: LedgerError) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "ledger_unavailable", error)
    }
}

impl From<ApprovalError> for AdminApiError {
    fn from(error: ApprovalError) -> Self {
        match error {
            ApprovalError::NotFound(_) => Self::not_found(error),
            _ => Self::new(StatusCode::CONFLICT, "unanswerable", error),
        }
    }
}

impl From<ConfigError> for AdminApiError {
    fn from(error: ConfigError) -> Self {
        Self::new(StatusCode::CONFLICT, "policy_unusable", error)
    }
}

impl From<ProjectError> for AdminApiError {
    fn from(error: ProjectError) -> Self {
        Self::internal(error)
    }
}

impl From<PlanError> for AdminApiError {
    fn from(error: PlanError) -> Self {
        if matches!(error, PlanError::Project(_)) { Self::internal(error) } else { Self::not_found(error) }
    }
}

macro_rules! from_rejections {
    ($($rejection:ty),*) => {$(
        impl From<$rejection> for AdminApiError {
            fn from(rejection: $rejection) -> Self {
                Self::new(rejection.status(), "invalid", rejection.body_text())
            }
        }
    )*};
}
from_rejections!(JsonRejection, PathRejection, QueryRejection);
