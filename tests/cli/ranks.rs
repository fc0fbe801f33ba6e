//! `--tp`: nodes that connect over the loopback interface, and mock GPUs.

use crate::generate::counting_model;
use crate::http::{Server, terminate};
use crate::sandbox::{Ran, Sandbox};
use serde_json::json;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

const MODEL: &str = "--model m --dummy-weights";
const SMALL: &str = "--max-batch 1 --chunk 2 --context 64";

/// The configs of a model `m` and of its draft `d`.
pub fn configs() -> Sandbox {
    let sandbox = Sandbox::new();
    let mut config = json!({
        "model_type": "mixtral", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1,
        "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64, "num_local_experts": 4, "eos_token_id": null,
    });
    sandbox.write("m/config.json", config.to_string());
    let draft = json!({
        "architectures": ["Qwen3DSparkModel"], "block_size": 1, "mask_token_id": 0, "target_layer_ids": [0],
        "markov_rank": 64, "enable_confidence_head": true,
    });
    config.as_object_mut().unwrap().extend(draft.as_object().unwrap().clone());
    sandbox.write("d/config.json", config.to_string());
    sandbox
}

struct Node(Child);

impl Drop for Node {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn two_nodes_answer_as_one_does_and_the_death_of_either_ends_the_other() {
    let (sandbox, body) = (configs(), json!({ "prompt": [1, 2, 3], "temperature": 1, "seed": 1 }));
    let expected = Server::start(&sandbox, &format!("{MODEL} {SMALL} --tp 4")).complete(&body).text();
    let start = || {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let flags = format!("{MODEL} {SMALL} --tp 4 --nodes 2 --meet {address} --node");
        let follower = Node(
            sandbox
                .command(&format!("serve {flags} 1"))
                .env("RAYON_NUM_THREADS", "1")
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        );
        let server = Server::start(&sandbox, &format!("{flags} 0"));
        assert_eq!(server.complete(&body).text(), expected);
        (server, follower)
    };
    // A cluster's manager signals all nodes, and node 0 still needs the others.
    let (mut server, mut follower) = start();
    terminate(&follower.0);
    assert_eq!(server.complete(&body).text(), expected);
    server.terminate();
    assert_eq!([server.exit_status(), follower.0.wait().unwrap().code()], [Some(0); 2]);

    let ((mut server, follower), killed) = (start(), Instant::now());
    drop(follower);
    server.read_until("is dead: its connection closed");
    assert!(server.exit_status() == Some(1) && killed.elapsed() < Duration::from_secs(30));

    let (server, mut follower) = start();
    drop(server);
    assert_eq!(follower.0.wait().unwrap().code(), Some(1));
}

#[test]
fn nodes_whose_weights_differ_are_refused() {
    let sandboxes = [counting_model(), counting_model()];
    for sandbox in &sandboxes {
        sandbox.write("m/config.json", sandbox.read("m/config.json").replace("heads\":1", "heads\":2"));
    }
    sandboxes[1].edit("m/model.safetensors", "model.layers.0.self_attn.o_proj.weight", |_, value| value + 1.0);
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let line = format!("generate --model m --prompt-ids 1 --tp 2 --nodes 2 --meet {address} --node");
    std::thread::scope(|scope| {
        for (node, sandbox) in sandboxes.iter().enumerate() {
            let line = format!("{line} {node}");
            scope.spawn(move || sandbox.refuses(&line, &["ranks 0 and 1 differ"]));
        }
    });
}

#[test]
fn tuning_for_ranks_leaves_a_server_of_those_no_shape_without_a_row() {
    let (sandbox, flags) = (configs(), format!("{MODEL} {SMALL} --tp 4 --tables tables"));
    sandbox.ok("tune --model m --tp 4 --tokens 1,2 --tables tables --budget 60");
    let log = Server::start(&sandbox, &flags).log.clone();
    assert!(log.contains("from the table") && !log.contains("no tuned row") && !log.contains("cost model"), "{log}");
}

/// The mock runs no kernel. It aborts at any call that the real libraries forbid, or could hang on.
#[test]
fn gpus_sum_inside_graphs_by_the_rules_of_cuda_and_nccl() {
    let sandbox = configs();
    sandbox.write("mock_gpus.c", include_str!("mock_gpus.c"));
    let mut cc = Command::new("cc");
    assert!(
        cc.args(["-shared", "-fPIC", "-O1", "-o", "libcuda.so", "mock_gpus.c"])
            .current_dir(sandbox.path(""))
            .status()
            .unwrap()
            .success()
    );
    let generate = |flags: &str, fault: &str| {
        let line = format!("generate --device cuda {MODEL} --prompt-ids 1,2 --max-tokens 8 {flags}");
        let mut command = sandbox.command(&line);
        command.env("LD_LIBRARY_PATH", sandbox.path("")).env("TILEWRIGHT_NCCL", sandbox.path("libcuda.so"));
        Ran::of(command.env("TILEWRIGHT_PTXAS", "none").env("MOCK_FAULT", fault))
    };
    // Each rank has two all-reduces in each of seven steps. With the draft every proposal is accepted, so there are
    // four steps, three of them after a draft pass. The all-reduce kernel does nothing here, so it fails its trial.
    for (flags, fault, status, said) in [
        ("--collectives", "", 0, "14 sums in graphs"),
        ("--tp 2", "", 0, "28 sums in graphs"),
        ("--tp 2 --draft d --draft-depth 1", "", 0, "28 sums in graphs"),
        ("--tp 2", "", 0, "does every sum: on rank 0 a trial of OneShot gave NaN where the library gave 0"),
        ("--tp 2", "apart", 0, "does every sum: cuMemSetAccess failed"),
        (
            "--tp 2 --all-reduce int8 --batch-invariant",
            "",
            2,
            "--all-reduce int8 cannot be used: with --batch-invariant",
        ),
        ("--all-reduce kernel", "", 2, "it needs --tp or --collectives"),
        ("--tp 2 --all-reduce int3", "", 2, "expected auto, library, kernel, int8 or int4"),
        ("--tp 2 --meter", "", 0, " 0 sums in graphs"),
        ("--tp 2", "graph", 1, "rank 1: cuGraphLaunch failed"),
        ("--tp 2", "hang", 1, "its GPU or its link hangs"),
        ("--tp 2", "sum", 1, "trial sum"),
        ("", "full", 2, "0.50 GB of it is free"),
        ("--tp 4", "", 2, "needs 4 cuda GPUs on this machine, and it has 2"),
    ] {
        let ran = generate(flags, fault);
        assert!(
            ran.status == Some(status) && ran.stderr.contains(said),
            "{flags} {fault}: {:?}\n{}",
            ran.status,
            ran.stderr
        );
    }
}
