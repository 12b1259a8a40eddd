//! Serves the dashboard's embedded static files. They contain no user data, so they need no authentication.

use axum::response::IntoResponse;
use http::{Uri, header::CONTENT_TYPE};

use crate::error::AdminApiError;

macro_rules! embed_files {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("assets/", $name)))),*] };
}

const ASSET_FILES: &[(&str, &str)] = embed_files![
    "index.html" "icon.svg" "theme.css" "layout.css" "components.css" "chart.css" "pages.css"
    "app.js" "actions.js" "api.js" "chart.js" "components.js" "dom.js" "format.js" "forms.js" "icons.js" "layout.js"
    "live.js" "urls.js"
    "pages/activity.js" "pages/approvals.js" "pages/host.js" "pages/mandates.js" "pages/overview.js"
    "pages/payment.js" "pages/payments.js" "pages/plans.js" "pages/policy.js" "pages/scores.js" "pages/sign-in.js"
];

pub(crate) async fn serve_asset(uri: Uri) -> Result<impl IntoResponse, AdminApiError> {
    let requested_name = uri.path().strip_prefix('/').filter(|name| !name.is_empty()).unwrap_or("index.html");
    let asset = ASSET_FILES.iter().find(|(name, _)| *name == requested_name);
    let (name, text) = asset.ok_or_else(|| AdminApiError::not_found("no such path; try /, /healthz or /readyz"))?;
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Ok(([(CONTENT_TYPE, content_type)], *text))
}
