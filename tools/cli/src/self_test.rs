//! Lets a device use a native path only once that has given right results on it.
//!
//! Each path is tried in a child process, since a fault ends a CUDA context and a hang never returns. The verdict is cached.

use crate::flags::Global;
use crate::outcome::{Error, Outcome};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use tilewright_conformance::Status;
use tilewright_device::{Device, Kind};
use tilewright_jit::{Jit, Options};
use tilewright_passes::NativePath;

/// How long one path may take, with its compiling.
const DEADLINE: Duration = Duration::from_secs(60);
/// The child's first line, once the card has run a kernel of its plain target. Without it, a failure is not the path's.
const READY: &str = "ready";
/// Its last line, if every check has passed.
const PASSED: &str = "passed";

/// Each path that was tried, with why it failed if it did.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Verdict(pub Vec<(NativePath, Option<String>)>);

/// A device whose kernels take only paths that have passed.
pub struct Tested {
    pub device: Device,
    /// The target that was tested with its verdict, or why the test could not run.
    pub verdict: Option<(&'static str, Result<Verdict, String>)>,
    /// What the user should be told.
    pub warnings: Vec<String>,
}

impl Verdict {
    fn passed(&self) -> Vec<NativePath> {
        self.0.iter().filter(|(_, failure)| failure.is_none()).map(|(path, _)| *path).collect()
    }

    /// Tries each path beside those that have passed. `attempt` gives what the child printed, and whether it ended in time.
    fn find(
        paths: &[NativePath],
        attempt: impl Fn(&[NativePath]) -> Result<(String, bool), String>,
    ) -> Result<Verdict, String> {
        let mut verdict = Verdict::default();
        for &path in paths {
            let (text, has_ended) = attempt(&[verdict.passed(), vec![path]].concat())?;
            let mut lines = text.lines().skip_while(|line| *line != READY);
            let (is_ready, last) = (lines.next().is_some(), lines.last());
            let failure = match last {
                _ if !is_ready => return Err(text.lines().last().unwrap_or("it did not start").to_owned()),
                Some(PASSED) => None,
                // That is the fault of whatever else uses the card.
                Some(why) if why.to_lowercase().replace('_', " ").contains("out of memory") => return Err(why.into()),
                _ if !has_ended => Some(format!("it did not finish in {} s", DEADLINE.as_secs())),
                why => Some(why.unwrap_or("it crashed").to_owned()),
            };
            verdict.0.push((path, failure));
            // The others depend on the first.
            if verdict.passed().is_empty() {
                break;
            }
        }
        Ok(verdict)
    }
}

fn attempt(program: &[OsString], device: &Device, paths: &[NativePath]) -> Result<(String, bool), String> {
    let mut command = Command::new(program.first().ok_or("there is no command to run it")?);
    command.args(&program[1..]).args([
        "self-test",
        "--gpu",
        &device.ordinal().to_string(),
        "--target",
        device.target().name,
    ]);
    command.args(paths.iter().flat_map(|path| ["--path", path.name()]));
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().map_err(|error| error.to_string())?;
    let (mut output, (sender, receiver)) = (child.stdout.take().expect("it is piped"), mpsc::channel());
    std::thread::spawn(move || {
        let mut text = String::new();
        let _ = output.read_to_string(&mut text);
        sender.send(text)
    });
    let in_time = receiver.recv_timeout(DEADLINE).ok();
    let _ = child.kill();
    // A process that is stuck in the driver cannot be waited for.
    std::thread::spawn(move || child.wait());
    let has_ended = in_time.is_some();
    Ok((in_time.or_else(|| receiver.recv_timeout(DEADLINE / 6).ok()).unwrap_or_else(|| READY.into()), has_ended))
}

/// Tests the native paths of a device's target, unless the cache has the verdict. `program` starts the `tilewright` command, and
/// `announce` is told when a test begins.
pub fn tested(device: Device, program: &[OsString], options: &Options, announce: impl Fn(String)) -> Tested {
    let (target, name) = (device.target().name, &device.info().name);
    if device.target().paths().is_empty() || device.info().kind != Kind::Cuda {
        return Tested { device, verdict: None, warnings: Vec::new() };
    }
    let jit = Jit::new(&device, options.clone());
    let verdict = jit.verdict().map(Ok).unwrap_or_else(|| {
        announce(format!("testing the {target} code on this {name}, which is done once"));
        Verdict::find(device.target().paths(), |paths| attempt(program, &device, paths))
            .inspect(|it| jit.keep_verdict(it))
    });
    let failed = |(path, why): &(NativePath, Option<String>)| {
        Some(format!(
            "the {target} path `{path}` failed its self-test on this {name}, so `sm_80` code takes its place: {}",
            why.as_ref()?
        ))
    };
    let (passed, mut warnings) = match &verdict {
        Ok(verdict) => (verdict.passed(), verdict.0.iter().filter_map(failed).collect()),
        Err(why) => (
            Vec::new(),
            vec![format!("the self-test of {target} could not run, so this {name} gets `sm_80` code: {why}")],
        ),
    };
    warnings.extend(jit.take_notes());
    let device = if passed.is_empty() { plain(&device) } else { device.with_paths(&passed) };
    Tested { device, verdict: Some((target, verdict)), warnings }
}

fn plain(device: &Device) -> Device {
    device.with_target("sm_80").expect("every NVIDIA card runs it")
}

/// The paths that a child process of this command is to use.
#[derive(clap::Args)]
pub struct Paths {
    #[arg(long = "path", value_parser = |name: &str| serde_json::from_value::<NativePath>(name.into()))]
    pub all: Vec<NativePath>,
}

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    gpu: usize,
    #[arg(long)]
    target: String,
    #[command(flatten)]
    paths: Paths,
}

/// The child, which tests the last of its paths. Its last line says how that went.
pub fn run(args: &Args, _: &Global) -> Result<Outcome, Error> {
    let check = |device: &Device, prefix: &str| {
        let jit = Jit::new(device, Options { isolated: true, ..Options::default() });
        let report = tilewright_conformance::run(&jit, &Default::default(), &|name| name.starts_with(prefix), &|_| {});
        match report.checks.iter().find(|it| it.status != Status::Pass) {
            Some(failed) => Err(format!("{}: {}", failed.name, failed.detail.replace('\n', " "))),
            None if report.checks.is_empty() => Err(format!("there is no check {prefix}")),
            None => Ok(()),
        }
    };
    let test = || {
        let device = Device::gpu_numbered(Kind::Cuda, args.gpu).and_then(|it| it.with_target(&args.target));
        let (device, path) =
            (device.map_err(|error| error.to_string())?, args.paths.all.last().ok_or("no path is named")?);
        check(&plain(&device), "gemm/fp8_block/one-row")?;
        println!("{READY}");
        check(&device.with_paths(&args.paths.all), &format!("native/{path}/"))
    };
    let line = test().map_or_else(|why| why, |()| PASSED.into());
    Ok(Outcome::new(serde_json::json!({ "result": line }), line + "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use NativePath::{Fp8, Mxfp4, Nvfp4, Tma};

    const PATHS: [NativePath; 4] = [Tma, Fp8, Mxfp4, Nvfp4];

    fn with_fault(faulty: NativePath, text: &str, has_ended: bool) -> Result<Verdict, String> {
        Verdict::find(&PATHS, |paths| match paths.contains(&faulty) {
            true => Ok((text.into(), has_ended)),
            false => Ok((format!("a line from the driver\n{READY}\n{PASSED}\n"), true)),
        })
    }

    #[test]
    fn a_path_that_is_wrong_crashes_or_hangs_is_left_out_and_the_others_stay() {
        for (text, has_ended, why) in
            [("ready\nwrong\n", true, "wrong"), ("ready\n", true, "crashed"), ("ready\n", false, "60 s")]
        {
            let verdict = with_fault(Fp8, text, has_ended).unwrap();
            assert_eq!(verdict.passed(), [Tma, Mxfp4, Nvfp4]);
            assert!(verdict.0[1].1.as_ref().unwrap().contains(why), "{verdict:?}");
        }
    }

    #[test]
    fn without_the_first_path_there_is_none() {
        assert_eq!(with_fault(Tma, "ready\nwrong\n", true).unwrap().0, [(Tma, Some("wrong".into()))]);
    }

    #[test]
    fn a_child_that_cannot_use_the_card_gives_no_verdict() {
        assert_eq!(with_fault(Mxfp4, "out of memory\n", true), Err("out of memory".into()));
        assert!(with_fault(Mxfp4, "ready\nnative/mxfp4/0: CUDA_ERROR_OUT_OF_MEMORY\n", true).is_err());
    }
}
