//! Groups of CPU ranks, in one process and over the loopback interface.

use super::nccl::Nccl;
use super::{Group, Meeting, Rank, Task};
use crate::{Device, Error, Kind};
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;
use tilewright_ir::Elem;

const SILENCE: Duration = Duration::from_secs(1);

fn meetings() -> [Meeting; 2] {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    [0, 1].map(|node| Meeting { address: address.clone(), nodes: 2, node })
}

fn form(size: usize, meeting: &Meeting) -> Result<Vec<Group>, Error> {
    Group::form_with(size, Some(meeting), SILENCE)
}

fn call(meeting: &Meeting, greeting: &str) -> TcpStream {
    loop {
        if let Ok(mut stream) = TcpStream::connect(&meeting.address) {
            stream.write_all(greeting.as_bytes()).unwrap();
            return stream;
        }
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn ranks_on_two_nodes_add_in_their_order_though_idle_past_the_deadline() {
    let sum = |group: Group| {
        // These add up to 1 only from left to right.
        let (device, own) = (Device::cpu(), [1.0f32, 1e8, -1e8, 1.0][group.rank()]);
        let rank = Rank::join(&device, group).unwrap();
        let [from, to] = [own, 0.0].map(|x| device.upload(Elem::F32, &[1], &x.to_le_bytes()).unwrap());
        let recording = rank.record(vec![Task::Sum(from, to.clone())]).unwrap();
        thread::sleep(SILENCE * 3 / 2);
        rank.replay(&recording).unwrap();
        if let Some(group) = rank.group().filter(|group| group.rank() > 0) {
            assert_eq!(group.receive(), Ok(None));
        }
        to.read::<f32>().unwrap()[0]
    };
    let [first, second] = meetings();
    let leading = thread::spawn({
        let first = first.clone();
        move || form(4, &first).unwrap()
    });
    drop(call(&first, "GET / HTTP/1.0\r\n\r\n"));
    let groups = form(4, &second).unwrap().into_iter().chain(leading.join().unwrap());
    let threads: Vec<_> = groups.map(|group| thread::spawn(move || sum(group))).collect();
    assert_eq!(threads.into_iter().map(|it| it.join().unwrap()).collect::<Vec<_>>(), [1.0; 4]);
}

#[test]
fn a_silent_rank_ends_the_wait_for_it() {
    let [first, _] = meetings();
    let silent = thread::spawn({
        let first = first.clone();
        move || call(&first, "tilewright ranks 1 1 2\n")
    });
    let (leader, _open) = (form(2, &first).unwrap().remove(0), silent.join().unwrap());
    let error = leader.barrier().unwrap_err();
    assert_eq!(error, Error::Failed("rank 1 is dead: it has been silent for 1 s".into()));
}

#[test]
fn one_ranks_failure_reaches_all() {
    let groups = Group::form(3, None).unwrap();
    let error = groups[2].fail(Error::Input("too large".into()));
    assert_eq!(error, Error::Input("rank 2: too large".into()));
    assert_eq!((groups[1].receive(), groups[0].health().check()), (Err(error.clone()), Err(error)));

    let mut groups = Group::form(3, None).unwrap();
    groups.pop();
    assert_eq!(groups[1].receive(), Err(Error::Failed("rank 2 has stopped".into())));
}

#[test]
fn a_kernel_that_has_lost_a_peer_fails_every_rank() {
    let (device, mut groups) = (Device::cpu(), Group::form(2, None).unwrap());
    let (lost, patience) = (device.zeros(Elem::I32, &[3]).unwrap(), Duration::from_millis(20));
    let mut rank = Rank::join(&device, groups.remove(1)).unwrap();
    rank.watch(lost.clone(), patience);
    thread::sleep(patience);
    assert_eq!(rank.settle(), Ok(()));
    lost.write(&[0, 0, 1]).unwrap();
    thread::sleep(patience);
    let error = Error::Failed("rank 1: a peer is dead: it has not come to an all-reduce in 0.02 s".into());
    assert_eq!((rank.settle(), groups[0].barrier()), (Err(error.clone()), Err(error)));
}

#[test]
fn nodes_that_disagree_are_refused() {
    let [first, second] = meetings();
    let other = thread::spawn(move || form(2, &second).unwrap()[0].receive());
    let error = form(4, &first).err().unwrap();
    assert!(error.is_bad_input() && error.to_string().contains("for 2 ranks, and node 0 has 4"), "{error}");
    assert_eq!(other.join().unwrap(), Err(error));
    assert!(form(3, &first).is_err() && form(2, &Meeting { node: 2, ..first }).is_err());
}

#[test]
fn a_library_that_is_not_nccl_is_named() {
    for (path, why) in [("/absent/libnccl.so", "No such file"), ("libc.so.6", "ncclGetVersion")] {
        let error = Nccl::find(Kind::Cuda, Some(path.into())).err().unwrap().to_string();
        assert!(error.contains(path) && error.contains(why) && error.contains("TILEWRIGHT_NCCL"), "{error}");
    }
}

#[test]
#[ignore = "needs NCCL, on the loader's path or in TILEWRIGHT_NCCL, but no GPU"]
fn nccl_has_every_function_and_makes_an_id() {
    assert_ne!(Nccl::get(Kind::Cuda).unwrap().new_id().unwrap().0, [0; 128]);
}
