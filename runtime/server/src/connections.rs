//! Accepts connections and speaks HTTP on them. `axum::serve` would do, but for waiting for ever on a silent client.

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use std::pin::pin;
use std::time::Duration;
use tokio::net::TcpListener;

/// A connection is closed once it has waited `patience` for a request's headers, be that its first or a later one.
/// After `stop` the port is closed, and this ends with the last reply.
pub async fn serve(mut listener: TcpListener, router: Router, patience: Duration, stop: impl Future) {
    let (mut http, open, mut stop) = (http1::Builder::new(), GracefulShutdown::new(), pin!(stop));
    http.timer(TokioTimer::new()).header_read_timeout(patience);
    loop {
        // The trait's `accept` tries again after an error, such as too many open files.
        let (stream, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            _ = &mut stop => break,
        };
        // A token is a small packet, which must not wait for the next.
        drop(stream.set_nodelay(true));
        tokio::spawn(open.watch(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()))));
    }
    drop(listener);
    open.shutdown().await;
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
        runtime.spawn(serve(listener, router, PATIENCE, std::future::pending::<()>()));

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
