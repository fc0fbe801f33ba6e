//! The cache, as many processes share it, and `cache`.

use crate::sandbox::Sandbox;
use std::fs;

const COMPILE: &str = "compile lookup.tile --set picks=4 rows=4 h=64 --cache cache -o out";

#[test]
fn sixteen_processes_share_an_empty_cache_and_a_damaged_one() {
    let sandbox = Sandbox::new();
    let race = || std::thread::scope(|scope| (0..16).for_each(|_| _ = scope.spawn(|| sandbox.ok(COMPILE))));
    let damaged = || {
        let listed = sandbox.json("cache list --cache cache");
        listed["entries"].as_array().unwrap().iter().map(|entry| entry["damaged"] == true).collect::<Vec<_>>()
    };
    race();
    assert_eq!(damaged(), [false; 2]);
    let [binary, choice] =
        ["binaries", "choices"].map(|kind| format!("cache/v1/{kind}/{}", sandbox.list(&format!("cache/v1/{kind}"))[0]));
    let mut flipped = fs::read(sandbox.path(&binary)).unwrap();
    flipped[200] ^= 1;
    sandbox.write(&binary, flipped);
    sandbox.write(&choice, &fs::read(sandbox.path(&choice)).unwrap()[..40]);
    assert_eq!(damaged(), [true; 2]);
    race();
    assert_eq!(damaged(), [false; 2]);
}

#[test]
fn it_is_listed_cleared_and_limited() {
    let sandbox = Sandbox::new();
    let uses = || [0, 1].map(|_| sandbox.json(COMPILE)["kernels"][0]["cache"].take());
    assert_eq!(uses(), ["miss", "hit"]);
    assert!(sandbox.ok("cache list --cache cache").stdout.contains("\nlookup "));
    assert_eq!(sandbox.json("cache clear --cache cache")["removed"], 2);
    assert_eq!(uses(), ["miss", "hit"]);
    assert_eq!(sandbox.json("cache limit 0.5kB --cache cache")["limit"], 512);
    assert_eq!(uses(), ["miss", "miss"]);
    sandbox.refuses("cache limit much", &["500M"]);
}

#[test]
fn a_tuning_needs_no_cache() {
    let ran = Sandbox::new().ok("tune hasty.tile --set m=1 n=64 k=512 --cache hasty.tile/cache --json");
    assert!(ran.json()["rows"][0]["status"] == "tuned" && ran.stderr.contains("cannot write to the cache"));
}
