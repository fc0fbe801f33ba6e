//! Draft networks, against an oracle. `tools/fidelity/drafts.py --record` wrote the fixture: each draft's config, its
//! tensors' shapes, and the oracle's first pass on weights that are seeded by their names.

use crate::assert_refused;
use crate::families::{Shapes, from_names, recorded};
use crate::formats::{FP8, FP8_ACTIVATIONS, QUARK, SAME_WEIGHTS, rewritten};
use crate::running::{JIT, alone, relative_error, run};
use crate::tiny::{Saved, Tiny};
use serde::Deserialize;
use serde_json::{Value, json};
use tilewright_engine::{Drafting, Engine, Error, Model, Options, Proposed, Request};
use tilewright_ir::Elem::{Bf16, F16};

/// Eight roundings of f16.
const TOLERANCE: f32 = 0.004;

#[derive(Deserialize)]
pub struct Recorded {
    family: String,
    pub config: Value,
    pub tensors: Shapes,
    prompt: Vec<u32>,
    logits: Vec<Vec<f32>>,
    confidence: Option<Vec<f32>>,
}

fn all() -> impl Iterator<Item = Recorded> {
    include_str!("drafts.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
}

pub fn dspark() -> Recorded {
    all().next().unwrap()
}

pub fn drafting(draft: &Saved) -> Drafting {
    Drafting::new(draft.path().to_str().unwrap())
}

impl Recorded {
    pub fn draft(&self) -> Tiny {
        from_names(&self.config, &self.tensors, F16)
    }

    fn first_pass(&self, model: &Model) -> Proposed {
        let options = Options { batch_invariant: true, chunk: 4, ..alone(4) };
        let request = Request { proposals: true, ..Request::greedy(self.prompt.clone(), 3) };
        run(&mut Engine::new(&JIT, model, &options).unwrap(), &[request]).unwrap().remove(0).proposals.remove(0)
    }

    fn open(&self, drafting: &Drafting) -> Result<Model, Error> {
        recorded(&self.family).model(F16).save().open().with_draft(drafting)
    }

    /// The relative error of each row of logits.
    fn errors(&self, pass: &Proposed) -> Vec<f32> {
        pass.logits.iter().zip(&self.logits).map(|(ours, theirs)| relative_error(ours, theirs)).collect()
    }

    #[track_caller]
    fn assert_matches(&self, model: &Model) {
        let pass = self.first_pass(model);
        let errors = self.errors(&pass);
        assert_eq!((pass.anchor, pass.tokens.len()), (self.prompt.len(), self.logits.len()));
        assert!(errors.iter().all(|&error| error < TOLERANCE), "{errors:?}");
        let [ours, theirs] = [&pass.confidence, &self.confidence].map(|it| it.clone().unwrap_or_default());
        assert!(
            ours.len() == theirs.len() && ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() < TOLERANCE),
            "{ours:?}"
        );
    }
}

#[test]
fn each_kind_of_draft_gives_the_oracles_logits_and_fails_when_shifted_by_a_row() {
    assert_eq!(all().count(), 4);
    for recorded in all() {
        let draft = recorded.draft().save();
        recorded.assert_matches(&recorded.open(&drafting(&draft)).unwrap());
        let offset = Some(usize::from(recorded.config["architectures"][0] != "DFlashDraftModel"));
        let errors =
            recorded.errors(&recorded.first_pass(&recorded.open(&Drafting { offset, ..drafting(&draft) }).unwrap()));
        assert!(errors.len() > 1 && errors.iter().all(|&error| error > TOLERANCE), "{errors:?}");
    }
}

#[test]
fn a_draft_can_be_bundled_and_shared_among_ranks() {
    let dspark = dspark();
    let (model, draft) = (recorded(&dspark.family).model(F16).save(), dspark.draft().save());
    assert_refused(model.open().with_draft(&Drafting::new("bundled")), &["--draft", "dspark/config.json"]);
    std::fs::rename(draft.path(), model.path().join("dspark")).unwrap();
    dspark.assert_matches(&model.open().with_draft(&drafting(&model)).unwrap());
    dspark.assert_matches(&model.open().with_draft(&Drafting::new(" Bundled")).unwrap().split(2).unwrap());
}

#[test]
fn a_quantised_draft_gives_the_logits_of_its_weights() {
    let dspark = dspark();
    let model = recorded(&dspark.family).model(Bf16).save();
    let first_row =
        |draft: &Tiny| dspark.first_pass(&model.open().with_draft(&drafting(&draft.save())).unwrap()).logits.remove(0);
    for (layouts, tolerance) in [([("_proj", FP8), ("fc", FP8)], FP8_ACTIVATIONS), ([("mlp", QUARK); 2], SAME_WEIGHTS)]
    {
        let [plain, quantised] = rewritten(|| from_names(&dspark.config, &dspark.tensors, Bf16), &layouts);
        let error = relative_error(&first_row(&quantised), &first_row(&plain));
        assert!(error < tolerance, "{error}");
    }
}

#[test]
fn a_draft_that_does_not_fit_the_model_is_refused() {
    let dspark = dspark();
    for (field, value, cause) in [
        ("architectures", json!(["Qwen3Eagle3Model"]), "Qwen3DSparkModel"),
        ("hidden_size", json!(256), "another model"),
        ("num_target_layers", json!(36), "another model"),
        ("target_layer_ids", json!([0, 2]), "from -1 to 1"),
        ("mask_token_id", json!(131), "token id"),
        ("block_size", json!(65), "64"),
        ("markov_head_type", json!("rnn"), "not supported"),
    ] {
        let mut draft = dspark.draft();
        draft.config[field] = value;
        assert_refused(dspark.open(&drafting(&draft.save())), &["--draft", field, cause]);
    }
    let mut draft = dspark.draft();
    let saved = draft.save();
    assert_refused(
        dspark.open(&Drafting { depth: Some(4), ..drafting(&saved) }),
        &["--draft-depth is 4", "proposes 3"],
    );
    assert_refused(dspark.open(&Drafting { offset: Some(3), ..drafting(&saved) }), &["3 queries", "offset of 3"]);
    assert_refused(dspark.open(&Drafting { queries: Some(2), ..Drafting::new("ngram") }), &["not for ngram"]);
    draft.config["markov_rank"] = json!(0);
    assert_refused(dspark.open(&drafting(&draft.save())), &["confidence_head.proj.weight", "[1, 128]"]);
    draft.config["enable_confidence_head"] = json!(false);
    assert_refused(dspark.open(&drafting(&draft.save())), &["has no place"]);
}
