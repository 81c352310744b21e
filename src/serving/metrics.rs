//! `/metrics` and the log level over HTTPS, for those whom the API server allows.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::put;
use capstan_api::pki::{Algorithm, Authority, Subject};
use capstan_api::{SignedDuration, Timestamp};
use capstan_runtime::ApiClient;
use capstan_runtime::telemetry::{ListenAddress, metrics_routes, set_verbosity};
use http::StatusCode;
use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};

use crate::access::{Authorizer, Decision};
use crate::{Https, ServerCertificate, TlsVersion};

/// Longer than any process runs.
const LIFETIME: SignedDuration = SignedDuration::from_hours(10 * 365 * 24);

const LOG_LEVEL: &str = "/debug/flags/v";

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
    let allowed_to = |verb, path| {
        from_fn_with_state(Arc::new(Authorizer::new(client.clone(), (verb, path))), require_access)
    };
    let log_level = put(set_log_level).route_layer(allowed_to("put", LOG_LEVEL));
    let routes = metrics_routes().route_layer(allowed_to("get", "/metrics")).route(LOG_LEVEL, log_level);
    Https::serve(listener, identity.into(), min_version, routes)?;
    Ok(())
}

/// The body is a value for `--v`. It lasts until the process ends.
async fn set_log_level(body: String) -> (StatusCode, String) {
    let Ok(verbosity) = body.trim().parse::<u8>() else {
        return (StatusCode::BAD_REQUEST, "send a number from 0 to 255\n".to_owned());
    };
    set_verbosity(verbosity);
    tracing::info!(verbosity, "changed the log level");
    (StatusCode::OK, format!("the log level is {verbosity}\n"))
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
            let (verb, path) = authorizer.permission;
            (StatusCode::FORBIDDEN, format!("this needs {verb} on the non-resource URL {path}\n"))
                .into_response()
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
