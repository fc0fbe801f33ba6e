//! `accuracy/*` and `prompts/*`: what a model answers through a server.

use super::{baseline_of, prompts};
use crate::baseline::{Graded, Sampling};
use crate::client::{Asked, Client};
use crate::gate::{Finding, Gate, Stop};
use crate::gsm8k::{self, Question};
use tilewright_jit::{Error, lock};

const SCORE: &str = "accuracy/gsm8k";
const PAIRED: &str = "accuracy/gsm8k-paired";
const USUAL_SAMPLES: usize = 200;

pub type Questions = Result<Vec<Question>, Stop>;

pub fn names(gate: &Gate) -> Vec<&'static str> {
    [SCORE, PAIRED].into_iter().chain(prompts::names(gate.plan.profile)).collect()
}

/// Reads the questions. A bad file from the user is an error, but an unreachable hub only makes the checks skip.
pub fn read(gate: &Gate) -> Result<Questions, Error> {
    let has_subject = gate.plan.model.is_some() || gate.plan.server.is_some();
    if !has_subject || !(gate.will_run(SCORE) || gate.will_run(PAIRED)) {
        return Ok(Ok(Vec::new()));
    }
    let unreachable = |error| Stop::Skipped(format!("there are no questions: {error}; `--data FILE` gives them"));
    let questions = match gate.plan.data {
        Some(path) => Ok(gsm8k::read(path)?),
        None => gsm8k::download().map_err(unreachable),
    };
    match (questions, gate.plan.profile.accuracy.samples.map(|samples| samples.0 as usize)) {
        (Ok(all), Some(samples)) if all.len() < samples => {
            Err(Error::Input(format!("accuracy.samples is {samples}, and there are only {} questions", all.len())))
        }
        (all, samples) => Ok(all.map(|all| all.into_iter().take(samples.unwrap_or(USUAL_SAMPLES)).collect())),
    }
}

/// Runs these checks. Returns false if the server failed.
pub fn check(gate: &Gate, connect: &dyn Fn() -> Result<Client, Stop>, questions: &Questions) -> bool {
    let names: Vec<_> = names(gate).into_iter().filter(|name| gate.admits(name)).collect();
    if names.is_empty() {
        return true;
    }
    let (profile, mut client) = (gate.plan.profile, connect());
    let settings = &profile.accuracy;
    let sampling =
        Sampling { temperature: settings.temperature.0, top_p: settings.top_p.0, max_tokens: settings.max_tokens.0 };
    let served = client.as_ref().map(|client| client.model.clone()).unwrap_or_default();
    let name = gate.plan.model.as_ref().map_or(&served, |model| &model.name).clone();
    // The model's flags do not describe how an external server runs it.
    let remote = gate.plan.server.as_ref().map(|_| format!("another server's {served}"));
    let of = remote.clone().or(gate.plan.model.as_ref().map(|model| model.description.clone())).unwrap_or_default();
    // After the server has failed once, later checks fail without waiting for it.
    let mut ask = |check: &str, prompts: Vec<Asked>| {
        let progress =
            |done| (gate.plan.progress)(crate::Progress::Launching(&format!("{check}: {done} of {}", prompts.len())));
        let answers = client.clone()?.ask(&prompts, sampling, (profile.seed, settings.streams.0), progress);
        answers.inspect_err(|stop| client = Err(stop.clone()))
    };

    let baseline = baseline_of(gate, &gate.plan.baseline.gsm8k, &name);
    let graded = match &baseline {
        _ if !names.contains(&SCORE) && !names.contains(&PAIRED) => Err(Stop::Excused(String::new())),
        Err(stop) if !names.contains(&SCORE) && !gate.plan.is_recording => Err(stop.clone()),
        _ => questions.as_ref().map_err(Stop::clone).and_then(|questions| {
            let answers = ask(SCORE, questions.iter().map(|it| (it.prompt(), Default::default())).collect())?;
            let right =
                questions.iter().zip(&answers).map(|(question, it)| (question.id(), question.is_right(&it.text)));
            Ok((Graded { of, sampling, right: right.collect() }, answers.iter().filter(|it| it.is_cut).count()))
        }),
    };
    if let Ok((graded, _)) = &graded
        && gate.plan.is_recording
        && has_power(graded.right.values(), settings.significance.0).is_ok()
    {
        lock(&gate.measured).gsm8k.insert(name, graded.clone());
    }
    let mut answers = None;
    for &check in &names {
        let finding = match check {
            SCORE => graded.clone().and_then(|(graded, cut)| score(&graded, cut, settings.threshold.0)),
            PAIRED => graded.clone().and_then(|(graded, _)| match gate.plan.is_recording {
                true => has_power(graded.right.values(), settings.significance.0)
                    .map(|()| format!("recorded {} answers", graded.right.len())),
                false => paired(&graded, baseline.clone()?, settings.significance.0),
            }),
            _ => {
                let asked = || profile.prompt.iter().map(prompts::request).collect();
                let answers = answers.get_or_insert_with(|| ask("prompts", asked()));
                answers.clone().and_then(|answers| prompts::judge(check, profile, &answers))
            }
        };
        gate.conclude(check, finding.map(|said| remote.iter().fold(said, |said, of| format!("{said}; from {of}"))));
    }
    !matches!(client, Err(Stop::Failed(_)))
}

fn score(graded: &Graded, cut: usize, threshold: f64) -> Finding {
    let (right, all) = (graded.right.values().filter(|&&right| right).count(), graded.right.len());
    let share = right as f64 / all as f64;
    let said =
        format!("{right} of {all} are right, {share:.3}, and the threshold is {threshold}; {cut} met the token limit");
    if share >= threshold { Ok(said) } else { Err(Stop::Failed(said)) }
}

fn paired(graded: &Graded, baseline: &Graded, significance: f64) -> Finding {
    let Graded { of, sampling, right: before } = baseline;
    let (all, new) = (graded.right.len(), graded.right.keys().filter(|id| !before.contains_key(*id)).count());
    if *sampling != graded.sampling {
        let Sampling { temperature, top_p, max_tokens } = sampling;
        let had = format!("temperature={temperature} top_p={top_p} max_tokens={max_tokens}");
        return Err(Stop::Skipped(format!("the baseline was sampled otherwise, with {had}")));
    } else if new > 0 {
        return Err(Stop::Skipped(format!(
            "the baseline lacks {new} of the {all} questions: `--record` makes a new one"
        )));
    }
    has_power(graded.right.keys().map(|id| &before[id]), significance)?;
    let turned = |to: bool| graded.right.iter().filter(|&(id, &now)| now == to && before[id] != to).count();
    let (lost, gained) = (turned(false), turned(true));
    let chance = mcnemar(lost, gained);
    let said = format!(
        "against {of}, {lost} of {all} were lost and {gained} gained: p = {chance:.3}, and the limit is {significance}"
    );
    if chance >= significance { Ok(said) } else { Err(Stop::Failed(said)) }
}

/// Checks that the baseline has enough right answers for the paired test to be able to fail.
fn has_power<'a>(right: impl Iterator<Item = &'a bool>, significance: f64) -> Result<(), Stop> {
    let why = "the baseline has so few right answers that even the loss of all could be chance";
    if mcnemar(right.filter(|&&right| right).count(), 0) < significance {
        Ok(())
    } else {
        Err(Stop::Skipped(why.into()))
    }
}

/// McNemar's exact test, one-sided: the probability of losing at least this many answers, if a changed answer were
/// equally likely to be lost or gained.
fn mcnemar(lost: usize, gained: usize) -> f64 {
    let (changed, factorial) = (lost + gained, |n: usize| libm::lgamma(n as f64 + 1.0));
    let chance = |k| {
        (factorial(changed) - factorial(k) - factorial(changed - k) - changed as f64 * std::f64::consts::LN_2).exp()
    };
    (lost..=changed).map(chance).sum::<f64>().min(1.0)
}

#[cfg(test)]
mod tests {
    use super::mcnemar;

    #[test]
    fn mcnemars_test_is_the_tail_of_a_fair_coin() {
        for (lost, gained, chance) in [(0, 0, 1.0), (7, 0, 1.0 / 128.0), (8, 2, 56.0 / 1024.0), (2, 8, 1013.0 / 1024.0)]
        {
            assert!((mcnemar(lost, gained) - chance).abs() < 1e-12, "{lost} {gained}");
        }
        assert!((mcnemar(1000, 1000) - 0.5089).abs() < 1e-4);
    }
}
