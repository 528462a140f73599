//! The table of features, the pairs that are refused, and a few cases that cover all other combinations.

use std::collections::BTreeSet;

use fastrand::Rng;

/// Each kind of feature, with its choices. The first is the plain one.
pub const FEATURES: [(&str, &[&str]); 15] = [
    ("Device", &["CPU", "A2", "A3", "950", "310P"]),
    ("Family", &["dense", "MoE", "hybrid", "hybrid MoE", "dense with pictures", "hybrid with pictures"]),
    ("Weights", &["floats", "w8a8", "w4a8"]),
    ("Cache type", &["16-bit cache", "int8 cache"]),
    ("Execution mode", &["eager", "decode-only", "full"]),
    ("Drafts", &["no drafts", "n-gram drafts", "draft head", "draft model"]),
    ("Adapters", &["no adapters", "adapters"]),
    ("Grammars", &["free text", "grammar"]),
    ("Prefix cache", &["no prefix cache", "prefix cache", "second tier"]),
    ("Preemption", &["ample pool", "preemption"]),
    ("Ranks of a layer", &["one rank", "tensor parallel", "FlashComm", "decode context", "prefill context"]),
    ("Stages", &["one stage", "stages"]),
    ("Replicas", &["one replica", "replicas", "shared experts"]),
    ("Prefill", &["prefill here", "prefill apart"]),
    ("Sampling", &["greedy", "seeded"]),
];

/// Choices that an engine refuses together, and some words of its reason. "NPU" stands for any of them.
pub const REFUSED: &[(&[&str], &str)] = &[
    (&["adapters", "prefill context"], "cannot be combined with --prefill-context-parallel-size"),
    (&["draft model", "stages", "NPU"], "a draft model with pipeline stages"),
];

/// How many random cases compete for each place among those that are run.
const CANDIDATES: usize = 200;

/// One choice of each kind, in the order of [`FEATURES`].
#[derive(Clone, Debug, PartialEq)]
pub struct Case(Vec<&'static str>);

impl Case {
    /// The plain choices, but for these.
    pub fn of(choices: &[&str]) -> Self {
        let choices = Vec::from_iter(choices.iter().map(|&choice| if choice == "NPU" { "A2" } else { choice }));
        let choose = |all: &[&'static str]| *all.iter().find(|it| choices.contains(it)).unwrap_or(&all[0]);
        let case = Self(FEATURES.iter().map(|(_, all)| choose(all)).collect());
        assert!(choices.iter().all(|choice| case.has(choice)), "{choices:?} are no case");
        case
    }

    /// The same choices of these kinds, and the plain ones of the others.
    pub fn keeping(&self, kinds: &[&str]) -> Self {
        Self::of(&Vec::from_iter(kinds.iter().map(|kind| self.choice(kind))))
    }

    pub fn has(&self, choice: &str) -> bool {
        assert!(FEATURES.iter().any(|(_, all)| all.contains(&choice)), "{choice:?} is no feature");
        self.0.contains(&choice)
    }

    pub fn choice(&self, kind: &str) -> &'static str {
        self.0[FEATURES.iter().position(|(name, _)| *name == kind).expect("a kind of feature")]
    }

    fn is_refused(&self) -> bool {
        let holds = |choice: &&str| if *choice == "NPU" { !self.0.contains(&"CPU") } else { self.0.contains(choice) };
        REFUSED.iter().any(|(choices, _)| choices.iter().all(holds))
    }
}

/// Every way to take `count` of the choices, each from another of the `kinds`.
fn combinations(kinds: &[&[&'static str]], count: usize) -> Vec<Vec<&'static str>> {
    let [first, rest @ ..] = kinds else { return vec![Vec::new(); usize::from(count == 0)] };
    if count == 0 {
        return vec![Vec::new()];
    }
    let tails = combinations(rest, count - 1);
    let with_first = first.iter().flat_map(|&choice| tails.iter().map(move |tail| [&[choice], &tail[..]].concat()));
    with_first.chain(combinations(rest, count)).collect()
}

/// Cases among which any `strength` choices meet, unless they are refused together.
pub fn covering(strength: usize, seed: u64) -> Vec<Case> {
    let mut rng = Rng::with_seed(seed);
    let kinds = FEATURES.map(|(_, choices)| choices);
    let mut unmet = BTreeSet::from_iter(combinations(&kinds, strength));
    unmet.retain(|choices| !Case::of(choices).is_refused());
    let met_in = |case: &Case| combinations(&Vec::from_iter(case.0.chunks(1)), strength);
    let mut cases = Vec::new();
    while let Some(wanted) = unmet.first() {
        let mut choose =
            |all: &[&'static str]| *all.iter().find(|it| wanted.contains(it)).unwrap_or(&all[rng.usize(..all.len())]);
        let candidates = std::iter::repeat_with(|| Case(kinds.map(&mut choose).into()));
        let candidates = candidates.filter(|case| !case.is_refused()).take(CANDIDATES);
        let best =
            candidates.max_by_key(|case| met_in(case).iter().filter(|&met| unmet.contains(met)).count()).unwrap();
        for met in met_in(&best) {
            unmet.remove(&met);
        }
        cases.push(best);
    }
    cases
}

#[test]
fn every_pair_that_is_not_refused_is_in_a_case() {
    let cases = covering(2, 0);
    let choices = FEATURES.iter().flat_map(|(kind, all)| all.iter().map(move |&choice| (kind, choice)));
    for (kind, first) in choices.clone() {
        for (_, second) in choices.clone().filter(|(other, _)| *other != kind) {
            let is_met = cases.iter().any(|case| case.has(first) && case.has(second));
            assert_ne!(is_met, Case::of(&[first, second]).is_refused(), "{first} with {second}");
        }
    }
}

#[test]
fn the_manual_has_this_table() {
    let manual = include_str!("../../../../docs/combinations.md");
    for (kind, choices) in FEATURES {
        let row = format!("| {kind} | {} |", choices.join(", "));
        assert!(manual.contains(&row), "docs/combinations.md lacks the row\n{row}");
    }
    for (choices, _) in REFUSED {
        let row = format!("| {} with {} |", choices[0], choices[1]);
        assert!(manual.contains(&row), "docs/combinations.md lacks a row that starts with\n{row}");
    }
}
