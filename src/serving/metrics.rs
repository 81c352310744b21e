//! `/metrics` over HTTPS, for those whom the API server allows.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use capstan_api::pki::{Algorithm, Authority, Subject};
use capstan_api::{SignedDuration, Timestamp};
use capstan_runtime::ApiClient;
use capstan_runtime::telemetry::{ListenAddress, metrics_routes};
use http::StatusCode;
use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};

use crate::access::{Authorizer, Decision};
use crate::{Https, ServerCertificate, TlsVersion};

/// Longer than any process runs.
const LIFETIME: SignedDuration = SignedDuration::from_hours(10 * 365 * 24);

pub async fn serve_metrics(
    address: &ListenAddress,
    client: &ApiClient,
    min_version: TlsVersion,
) -> anyhow::Result<()> {
    let Some(listener) = address.bind().await? else { return Ok(()) };
    let (now, identity) = (Timestamp::now(), ServerCertificate::default());
    let ca =
        Authority::load(&Authority::generate("capstan-metrics-ca", Algorithm::EcdsaP256, LIFETIME, now)?)?;
    let subject = Subject::Server { name: "capstan-metrics", hosts: &["localhost"] };
    identity.set(&ca.issue(subject, Algorithm::EcdsaP256, LIFETIME, now)?)?;
    let routes = metrics_routes()
        .route_layer(from_fn_with_state(Arc::new(Authorizer::new(client.clone())), require_access));
    Https::serve(listener, identity.into(), min_version, routes)?;
    Ok(())
}

async fn require_access(State(authorizer): State<Arc<Authorizer>>, request: Request, next: Next) -> Response {
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let decision = match header.and_then(bearer_token) {
        Some(token) => authorizer.authorize(token).await,
        None => Decision::Unauthenticated,
    };
    match decision {
        Decision::Allowed => next.run(request).await,
        Decision::Unauthenticated => {
            (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], "send a valid bearer token\n")
                .into_response()
        }
        Decision::Forbidden => {
            (StatusCode::FORBIDDEN, "this needs get on the non-resource URL /metrics\n").into_response()
        }
        Decision::Unknown => {
            (StatusCode::SERVICE_UNAVAILABLE, "access could not be checked\n").into_response()
        }
    }
}

fn bearer_token(header: &str) -> Option<&str> {
    let (scheme, token) = header.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim_start())
}
