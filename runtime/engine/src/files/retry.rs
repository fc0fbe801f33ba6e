//! Repeats a request that the hub could not serve for the moment.

use std::io::{self, ErrorKind, Write};
use std::time::Duration;
use ureq::Body;
use ureq::http::Response;

pub(crate) const RETRIES: u32 = 5;
/// The first delay, unless the hub specifies one. It doubles with each retry.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// If the hub asks for a longer delay, the download fails at once.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// Why one attempt failed.
pub(crate) enum Setback {
    /// Another attempt may succeed, after the delay that the hub asked for, if any.
    Transient(io::Error, Option<Duration>),
    Lasting(io::Error),
}

/// A connection that broke is worth another attempt. One that could not be made is not, so that a machine with no
/// network starts a cached model without delay.
impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Setback {
        use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
        match error.kind() {
            BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof => Setback::Transient(error, None),
            _ => Setback::Lasting(error),
        }
    }
}

/// Returns the response, or an error if there is none or its status asks for a retry.
pub(crate) fn served(response: Result<Response<Body>, ureq::Error>) -> Result<Response<Body>, Setback> {
    let response = response.map_err(ureq::Error::into_io)?;
    let status = response.status();
    if ![408, 429, 500, 502, 503, 504].contains(&status.as_u16()) {
        return Ok(response);
    }
    let header = |name| response.headers().get(name)?.to_str().ok();
    // As in `"resolvers";r=0;t=55`, where `t` is the seconds until the quota is renewed.
    let renewal = || header("ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    let seconds = header("retry-after").or_else(|| renewal().filter(|_| status == 429));
    let wait = seconds.and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
    Err(Setback::Transient(io::Error::other(format!("the hub answers {status}")), wait))
}

/// Makes attempts for the file `name` until one succeeds, one fails for good, or the `most` retries are used up.
pub(crate) fn retry<T>(name: &str, most: u32, mut attempt: impl FnMut() -> Result<T, Setback>) -> io::Result<T> {
    let mut retries = 0;
    loop {
        let (error, wait) = match attempt() {
            Ok(value) => return Ok(value),
            Err(Setback::Lasting(error)) => return Err(error),
            Err(Setback::Transient(error, wait)) => (error, wait.unwrap_or(FIRST_WAIT * (1 << retries))),
        };
        if most == 0 {
            return Err(error);
        }
        if wait > LONGEST_WAIT {
            return Err(io::Error::other(format!("{error}, and asks for a wait of {} s", wait.as_secs())));
        }
        if retries == most {
            return Err(io::Error::other(format!("{error}, after {most} retries")));
        }
        let _ = writeln!(io::stderr(), "{name}: {error}; retrying in {} s", wait.as_secs_f64());
        std::thread::sleep(wait);
        retries += 1;
    }
}
