//! The routes, and the checks that a request goes through before it reaches the engine.

use crate::choice::{Choice, Text};
use crate::error::{ApiError, json_response};
use crate::intake::discard;
use crate::journal::{ID_HEADER, Record};
use crate::params::{Api, Body, MOST_CHOICES, Params};
use crate::prompts::{self, Prompt, too_long};
use crate::reply::Reply;
use crate::server::App;
use crate::{forms, tokens};
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::sync::Arc;
use std::time::Instant;

type Shared = State<Arc<App>>;

/// The router that answers until the engine is ready.
pub fn loading() -> Router {
    Router::new().fallback(async |request: Request| {
        discard(request.into_body().into_data_stream());
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the model is still loading")
    })
}

pub fn router(app: Arc<App>) -> Router {
    Router::new()
        .route(
            "/v1/chat/completions",
            post(|State(app), Extension(record), request| complete(app, Api::Chat, record, request)),
        )
        .route(
            "/v1/completions",
            post(|State(app), Extension(record), request| complete(app, Api::Completions, record, request)),
        )
        .route(
            "/v1/models",
            get(async |State(app): Shared| json_response(&json!({ "object": "list", "data": [model(&app)] }))),
        )
        .route("/v1/models/{*name}", get(one_model))
        .route("/tokenize", post(|State(app), request| convert(app, tokens::tokenize, request)))
        .route("/detokenize", post(|State(app), request| convert(app, tokens::detokenize, request)))
        .route_layer(from_fn_with_state(app.clone(), guard))
        .route(
            "/health",
            get(async |State(app): Shared| {
                app.worker.status.health().map(|()| json_response(&json!({ "status": "ok" })))
            }),
        )
        .route("/metrics", get(metrics))
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        })
        .with_state(app)
}

/// Gives the request its id, checks the key, and counts the response.
async fn guard(State(app): Shared, mut request: Request, next: Next) -> Response {
    let record = Arc::new(Record::new(request.headers(), app.settings.request_log.clone()));
    record.note("route", format!("{:.100}", request.uri().path()));
    request.extensions_mut().insert(record.clone());
    let header = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
    // Compare digests, so that the comparison's timing reveals nothing about the key.
    let mut response = match &app.settings.api_key {
        Some(key) if given.map(Sha256::digest) != Some(Sha256::digest(key)) => {
            let error = ApiError::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong");
            error.with_code("invalid_api_key").into_response()
        }
        _ => next.run(request).await,
    };
    app.metrics.response(response.status().as_u16());
    record.note("status", response.status().as_u16());
    response.headers_mut().extend(record.id.parse().map(|id| (header::HeaderName::from_static(ID_HEADER), id)));
    response
}

async fn metrics(State(app): Shared) -> Response {
    let status = &app.worker.status;
    let text = app.metrics.render(status.stats(), app.limits, status.health().is_ok(), app.intake.held_bytes());
    ([(header::CONTENT_TYPE, crate::metrics::CONTENT_TYPE)], text).into_response()
}

fn model(app: &App) -> Value {
    let (id, created, context) = (&app.settings.name, app.started, app.limits.context);
    json!({ "id": id, "object": "model", "created": created, "owned_by": "tilewright", "max_model_len": context })
}

async fn one_model(State(app): Shared, Path(name): Path<String>) -> Result<Response, ApiError> {
    check_model(&app, &name).map(|()| json_response(&model(&app)))
}

fn check_model(app: &App, name: &str) -> Result<(), ApiError> {
    if name == app.settings.name {
        return Ok(());
    }
    let message = format!("there is no model `{name:.200}`; this server has `{}`", app.settings.name);
    Err(ApiError::new(StatusCode::NOT_FOUND, message).with_code("model_not_found"))
}

fn bug(_: tokio::task::JoinError) -> ApiError {
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "a bug in Tilewright; please report it")
}

fn parse(app: &App, api: Api, bytes: &[u8]) -> Result<Body, ApiError> {
    let mut body = Body::parse(bytes, api, app.limits.context)?;
    body.take::<String>("model", "a string")?.iter().try_for_each(|name| check_model(app, name))?;
    Ok(body)
}

/// Answers a request that needs only the tokenizer.
async fn convert(
    app: Arc<App>,
    answer: fn(&App, Body) -> Result<Value, ApiError>,
    request: Request,
) -> Result<Response, ApiError> {
    let body = app.intake.receive(request.into_body()).await?;
    let work = move || answer(&app, parse(&app, Api::Chat, body.bytes())?).map(|it| json_response(&it));
    tokio::task::spawn_blocking(work).await.map_err(bug)?
}

async fn complete(app: Arc<App>, api: Api, record: Arc<Record>, request: Request) -> Result<Response, ApiError> {
    let body = app.intake.receive(request.into_body()).await?;
    let (arrived, own) = (Instant::now(), app.clone());
    let (params, prompts, requests) =
        tokio::task::spawn_blocking(move || prepare(&own, api, body.bytes())).await.map_err(bug)??;

    let tokenizer = app.settings.tokenizer.as_ref();
    // A choice that hits a stop string leaves the batch, which changes the rounding of the other choices' logits. For a
    // seed to be reproducible, that must happen at a fixed step, and not whenever this thread sees the token.
    let may_stop = !params.stops.is_empty() || params.expected.parsers.calls.is_some();
    let stops_in_step = params.request.repeatable && requests.len() > 1 && may_stop;
    let text = |index: usize| Text::new(api, &prompts[index / params.n], &params, tokenizer);
    let requests = requests.into_iter().enumerate().map(|(index, it)| (it, stops_in_step.then(|| text(index))));
    let choice = |(index, events)| Choice::new(index, events, api, &prompts[index / params.n], &params, tokenizer);
    let choices = app.worker.submit(requests.collect())?.into_iter().enumerate().map(choice).collect();
    let prompt_tokens = prompts.into_iter().map(|prompt| prompt.ids.len()).sum();
    Reply::new(app, api, params, choices, prompt_tokens, arrived, record).respond().await
}

/// Parses a body, and builds the engine's request for each choice.
fn prepare(
    app: &App,
    api: Api,
    bytes: &[u8],
) -> Result<(Params, Vec<Prompt>, Vec<tilewright_engine::Request>), ApiError> {
    let context = app.limits.context;
    let mut body = parse(app, api, bytes)?;
    let mut params = body.params(api, &app.settings.sampling)?;
    let prompts = prompts::read(api, &mut body, &mut params, &app.settings, context)?;
    forms::impose(app, &mut body, &mut params)?;
    body.finish(api, params.n)?;
    let (choices, most) = (prompts.len() * params.n, MOST_CHOICES.min(app.places()));
    if choices > most {
        return Err(ApiError::bad("n", format!("the request has {choices} choices, and the limit is {most}")));
    }
    let mut requests = Vec::new();
    for Prompt { ids, .. } in &prompts {
        let (length, wanted) = (ids.len(), params.max_tokens.unwrap_or(0).max(1));
        if length + wanted > context {
            return Err(too_long(
                api,
                format!("{length} tokens of prompt and {wanted} more do not fit the context of {context}"),
            ));
        }
        let max_tokens = params.max_tokens.unwrap_or(params.default_tokens.min(context - length));
        let request = tilewright_engine::Request { prompt: ids.clone(), max_tokens, ..params.request.clone() };
        request.check(app.settings.vocabulary, context)?;
        // The choices' seeds are far apart, so that requests with neighbouring seeds share none.
        let seeds = (requests.len()..).take(params.n).map(|choice| request.seed ^ (choice as u64) << 40);
        requests.extend(seeds.map(|seed| tilewright_engine::Request { seed, ..request.clone() }));
    }
    Ok((params, prompts, requests))
}
