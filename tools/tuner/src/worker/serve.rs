//! The worker's end: each request is answered on a thread of its own.

use super::measure::Measurer;
use super::process::Answer;
use super::{Candidate, Request, Setback};
use serde_json::json;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Duration;
use std::{process, thread};
use tilewright_device::Device;
use tilewright_jit::{Choice, Jit, Options, lock, model};

/// How long a driver may hold up the end of the process, as it does while a kernel hangs.
const LINGERING: Duration = Duration::from_secs(2);

/// Answers the requests on standard input, and ends the process when that closes. `options` should name no tables.
pub fn serve(device: &Device, options: &Options) -> io::Result<std::convert::Infallible> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (answers, measurer) = (&Mutex::new(socket.try_clone()?), &Mutex::new(Measurer::new(device, options)));
    socket.peer_addr()?;
    thread::scope(|scope| {
        let lines = BufReader::new(socket).lines().map_while(Result::ok);
        for (number, request) in lines.map_while(|line| serde_json::from_str::<(u64, Request)>(&line).ok()) {
            scope.spawn(move || {
                let answer = catch_unwind(AssertUnwindSafe(|| answer(device, options, measurer, request)));
                let answer = answer.unwrap_or_else(|panic| {
                    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                    Err(Setback::Crash(text.unwrap_or("a panic").to_owned()))
                });
                let _ = lock(answers).write_all(format!("{}\n", json!((number, answer))).as_bytes());
            });
        }
        scope.spawn(|| {
            thread::sleep(LINGERING);
            process::abort()
        });
        process::exit(0)
    })
}

fn answer(device: &Device, options: &Options, measurer: &Mutex<Measurer>, request: Request) -> Answer {
    // Use a new context for each request: a context keeps all that it compiles in memory, and the disk cache is enough.
    let jit = || Jit::new(device, options.clone());
    match request {
        Request::Choose { op, fields } => {
            let choice = if fields.is_empty() { Choice::Model } else { Choice::Flag(fields) };
            let reports = op.op()?.compile(&jit(), &choice)?.reports();
            Ok(json!(reports.into_iter().map(|report| report.schedule).collect::<Candidate>()))
        }
        Request::Build { op, kernel, schedule, fit, plant } => {
            let jit = jit();
            plant.map(|plant| plant.spring(&jit)).transpose()?;
            let kernel = &op.op()?.work(&jit).kernels[kernel];
            let schedule = if fit { model::fit(jit.hardware(), kernel, &schedule, &[])? } else { schedule };
            jit.build(kernel, &schedule)?;
            Ok(json!(schedule))
        }
        Request::Measure(row, step) => lock(measurer).take(row, step),
    }
}
