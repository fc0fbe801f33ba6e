//! The audit of the NVIDIA assembler's log, through a stand-in for the driver.

use crate::{Assembled, Assembler, Error, Resources};
use std::sync::Arc;

fn audit(log: String) -> Result<Resources, Error> {
    let link = Arc::new(move |_: &str, _: &str| Ok(Assembled { cubin: Vec::new(), log: log.clone() }));
    Ok(Assembler::Driver { version: "13.0".to_owned(), link }.assemble("", "sm_90a")?.unwrap().1)
}

fn log(spilled: u32) -> String {
    format!(
        "ptxas info    : Function properties for k\n    8 bytes stack frame, {spilled} bytes spill stores, 0 bytes spill \
         loads\nptxas info    : Used 168 registers, used 2 barriers, 8 bytes cumulative stack size\n"
    )
}

#[test]
fn a_clean_log_gives_the_resources() {
    assert_eq!(audit(log(0)), Ok(Resources { registers: 168, spill_bytes: 0, stack_bytes: 8, ..Resources::default() }));
}

#[test]
fn spills_and_notes_of_lost_speed_are_reported() {
    let serialised =
        "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized\n";
    for (log, cause) in [(log(24), "spills 24 bytes"), (serialised.to_owned() + &log(0), "serialised")] {
        assert!(audit(log).unwrap().loss().unwrap().contains(cause), "{cause}");
    }
    let persistent = |bytes| Resources { trades_registers: true, ..audit(log(bytes)).unwrap() }.loss().is_some();
    assert_eq!([32, 36].map(persistent), [false, true]);
}

#[test]
fn a_silent_or_missing_assembler_is_not_the_schedules_fault() {
    assert!(matches!(audit(String::new()), Err(Error::Assembler(_))));
    let missing = Assembler::Ptxas { path: "/no/such/ptxas".into(), version: String::new() };
    assert!(matches!(missing.assemble("", "sm_90a"), Err(Error::Assembler(why)) if why.contains("/no/such/ptxas")));
}

#[test]
fn too_few_registers_for_one_instruction_refuse_the_schedule() {
    let fatal = "ptxas fatal   : (C7602) Insufficient registers (80) to compile instruction at line 9";
    let link = Arc::new(|_: &str, _: &str| Err(fatal.to_owned()));
    let result = Assembler::Driver { version: "13.0".to_owned(), link }.assemble("", "sm_90a");
    assert!(matches!(result, Err(Error::Refused(refusal)) if refusal.reason.contains("registers (80)")));
}
