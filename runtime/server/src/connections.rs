//! Accepts connections and serves HTTP on them. `axum::serve` is not used, because it waits for ever on a silent
//! client.

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use std::io::ErrorKind;
use std::pin::pin;
use std::time::{Duration, Instant};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

/// The most that a connection buffers, which is also the limit on a request's headers.
const BUFFER_BYTES: usize = 64 << 10;

/// While `accept` fails, how often it is retried, and how often that is logged.
const ACCEPT_PERIOD: Duration = Duration::from_millis(50);
const COMPLAINT_PERIOD: Duration = Duration::from_secs(60);

/// Serves each request with the current router in `routers`. A connection is closed after waiting `patience` for the
/// headers of any request. After `stop` the port is closed, and this returns once the last reply is sent.
pub async fn serve(
    listener: TcpListener,
    routers: watch::Receiver<Router>,
    patience: Duration,
    stop: impl Future,
    log: fn(&str),
) {
    let (mut http, open, mut stop) = (http1::Builder::new(), GracefulShutdown::new(), pin!(stop));
    http.timer(TokioTimer::new()).header_read_timeout(patience).max_buf_size(BUFFER_BYTES);
    let mut complained = None;
    loop {
        let stream = tokio::select! {
            stream = accept(&listener, &mut complained, log) => stream,
            _ = &mut stop => break,
        };
        // Disable Nagle's algorithm: a token is a small packet, which must not wait for the next.
        drop(stream.set_nodelay(true));
        let routers = routers.clone();
        let service = service_fn(move |request| TowerToHyperService::new(routers.borrow().clone()).call(request));
        tokio::spawn(open.watch(http.serve_connection(TokioIo::new(stream), service)));
    }
    drop(listener);
    open.shutdown().await;
}

async fn accept(listener: &TcpListener, complained: &mut Option<Instant>, log: fn(&str)) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            // That client has left already.
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
            Err(error) => {
                if complained.is_none_or(|when| when.elapsed() > COMPLAINT_PERIOD) {
                    let limit = rlimit::Resource::NOFILE.get_soft();
                    let limit = limit.map(|most| format!(" (`ulimit -n` is {most})")).unwrap_or_default();
                    log(&format!("warning: new connections wait, since none can be accepted: {error}{limit}"));
                    *complained = Some(Instant::now());
                }
                tokio::time::sleep(ACCEPT_PERIOD).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Read, Write};
    use std::net::TcpStream;

    #[test]
    fn a_silent_client_is_dropped_and_a_slow_reply_is_not() {
        const PATIENCE: Duration = Duration::from_millis(500);
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        let slowly = || async {
            tokio::time::sleep(2 * PATIENCE).await;
            "late"
        };
        let router = Router::new().route("/", axum::routing::get(slowly));
        runtime.spawn(serve(listener, watch::channel(router).1, PATIENCE, std::future::pending::<()>(), |_| {}));

        let heard_before_the_close = |sent: &str| {
            let (mut stream, mut heard) = (TcpStream::connect(address).unwrap(), String::new());
            stream.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
            stream.write_all(sent.as_bytes()).unwrap();
            stream.read_to_string(&mut heard).unwrap();
            heard
        };
        assert_eq!(heard_before_the_close(""), "");
        assert_eq!(heard_before_the_close("GET / HTTP/1.1\r\nHo"), "");
        assert!(heard_before_the_close("GET / HTTP/1.1\r\nHost: x\r\n\r\n").ends_with("late"));
    }
}
