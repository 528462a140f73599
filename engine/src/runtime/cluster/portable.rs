//! A submission as it crosses a link. What its requests share on the leader travels once, and is shared on arrival.

use std::io;
use std::iter::zip;
use std::sync::{Arc, OnceLock};

use jumar_actors::grammar::{Constraint, Grammar};
use jumar_actors::{Request, SequenceId, Submission, SubmissionId, Terms};
use jumar_devices::sampling::Params;
use jumar_devices::{Adapter, Digest, Picture, Placed, TokenId};
use serde::{Deserialize, Serialize};

use super::adapters::Received;
use crate::runtime::GrammarCompiler;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Portable {
    id: SubmissionId,
    runs: Vec<Run>,
    /// Those of all its prompts, in order. They follow its frame.
    #[serde(skip)]
    pub(super) pictures: Vec<Arc<Picture>>,
}

/// Consecutive requests that differ only in what a [`Prompt`] holds.
#[derive(Debug, Serialize, Deserialize)]
struct Run {
    params: Params,
    terms: Terms,
    /// That of the terms, which do not carry it.
    adapter: Option<Digest>,
    /// The grammar's source.
    grammar: Option<String>,
    prompts: Vec<Prompt>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Prompt {
    first: SequenceId,
    tokens: Arc<[TokenId]>,
    /// Where each of its pictures starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    positions: Vec<usize>,
    choices: usize,
    seed: u64,
    max_tokens: usize,
}

impl Portable {
    pub(super) fn new(Submission { id, requests }: Submission) -> Self {
        let prompt = |(first, request): &(SequenceId, Request)| Prompt {
            first: *first,
            tokens: request.prompt.clone(),
            positions: request.pictures.iter().map(|placed| placed.position).collect(),
            choices: request.choices,
            seed: request.params.seed,
            max_tokens: request.terms.max_tokens,
        };
        let run = |requests: &[(SequenceId, Request)]| {
            let (_, Request { params, terms, grammar, .. }) = &requests[0];
            let grammar = grammar.as_ref().map(|grammar| grammar.source().to_owned());
            Run {
                params: params.clone(),
                terms: terms.clone(),
                adapter: terms.realm().adapter,
                grammar,
                prompts: requests.iter().map(prompt).collect(),
            }
        };
        let runs = requests.chunk_by(|(_, a), (_, b)| are_alike(a, b)).map(run).collect();
        let placed = requests.iter().flat_map(|(_, request)| request.pictures.iter());
        Self { id, runs, pictures: placed.map(|placed| placed.picture.clone()).collect() }
    }

    /// How many pictures its prompts have a place for.
    pub(super) fn placed_pictures(&self) -> usize {
        self.runs.iter().flat_map(|run| &run.prompts).map(|prompt| prompt.positions.len()).sum()
    }

    pub(super) fn adapters(&self) -> impl Iterator<Item = &Arc<Adapter>> {
        self.runs.iter().filter_map(|run| run.terms.adapter.as_ref())
    }

    pub(super) fn restore(self, compiler: &GrammarCompiler, adapters: &Received) -> io::Result<Submission> {
        let mut requests = Vec::new();
        let mut arrived = self.pictures.into_iter();
        for Run { params, terms, adapter, grammar, prompts } in self.runs {
            let terms = Terms { adapter: adapters.get(adapter)?, ..terms };
            let grammar = grammar.map(|source| {
                Arc::new(Uncompiled { source, compiler: compiler.clone(), compiled: OnceLock::new() })
                    as Arc<dyn Grammar>
            });
            for Prompt { first, tokens, positions, choices, seed, max_tokens } in prompts {
                let pictures =
                    zip(positions, &mut arrived).map(|(position, picture)| Placed { position, picture }).collect();
                let params = Params { seed, ..params.clone() };
                let terms = Terms { max_tokens, ..terms.clone() };
                let grammar = grammar.clone();
                requests.push((first, Request { prompt: tokens, pictures, choices, params, grammar, terms }));
            }
        }
        Ok(Submission { id: self.id, requests })
    }
}

/// Whether two requests can be in one [`Run`]. Lists count as equal only if they are the very same, so none is read.
fn are_alike(a: &Request, b: &Request) -> bool {
    fn same<T>(a: &Arc<[T]>, b: &Arc<[T]>) -> bool {
        Arc::ptr_eq(a, b) || a.is_empty() && b.is_empty()
    }
    let numbers = |request: &Request| {
        let params = Params {
            seed: 0,
            logit_bias: Arc::default(),
            allowed_tokens: None,
            bad_words: Arc::default(),
            stop_tokens: Arc::default(),
            ..request.params.clone()
        };
        (params, Terms { max_tokens: 0, stop_tokens: Arc::default(), ..request.terms.clone() })
    };
    let addresses = |request: &Request| {
        let grammar = request.grammar.as_ref().map(|grammar| Arc::as_ptr(grammar).addr());
        (grammar, request.params.allowed_tokens.as_ref().map(Arc::as_ptr))
    };
    numbers(a) == numbers(b)
        && addresses(a) == addresses(b)
        && same(&a.params.logit_bias, &b.params.logit_bias)
        && same(&a.params.bad_words, &b.params.bad_words)
        && same(&a.params.stop_tokens, &b.params.stop_tokens)
        && same(&a.terms.stop_tokens, &b.terms.stop_tokens)
}

/// A grammar from the leader. Its first mask job compiles it, so that it holds up nothing else on the link.
struct Uncompiled {
    source: String,
    compiler: GrammarCompiler,
    compiled: OnceLock<Result<Arc<dyn Grammar>, String>>,
}

impl Grammar for Uncompiled {
    fn start(self: Arc<Self>) -> Result<Box<dyn Constraint>, String> {
        let compile = || (self.compiler)(&self.source).map_err(|error| error.to_string());
        self.compiled.get_or_init(compile).clone()?.start()
    }

    fn source(&self) -> &str {
        &self.source
    }
}

impl std::fmt::Debug for Uncompiled {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Uncompiled").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use jumar_actors::Salt;

    use super::*;
    use crate::runtime::cluster::wire::{Frame, read_frame, write_frame};

    /// The requests as they arrive, and the bytes that they took.
    fn cross(requests: &[Request]) -> (Vec<Request>, usize) {
        let requests = (0..).map(SequenceId).zip(requests.iter().cloned()).collect();
        let mut bytes = Vec::new();
        write_frame(&mut bytes, &Frame::Submit(0, Portable::new(Submission { id: SubmissionId(0), requests })))
            .unwrap();
        let compiler: GrammarCompiler = Arc::new(|_| unreachable!());
        let Frame::Submit(_, arrived) = read_frame(&mut &bytes[..]).unwrap() else { panic!("another frame came") };
        let arrived = arrived.restore(&compiler, &Received::default()).unwrap();
        (arrived.requests.into_iter().map(|(_, request)| request).collect(), bytes.len())
    }

    #[test]
    fn requests_cross_the_link_unchanged() {
        let params = Params { temperature: 0.7, seed: u64::MAX, logit_bias: [(3, -0.1)].into(), ..Params::default() };
        let mut requests = vec![Request::plain([5, 6], params, 9)];
        let changes: [fn(&mut Request); 7] = [
            |request| (request.choices, request.params.seed, request.terms.max_tokens) = (3, 4, 5),
            |request| request.params.temperature = 0.1,
            |request| request.params.logit_bias = [(3, 1.0)].into(),
            |request| request.params.allowed_tokens = Some([1].into()),
            |request| request.params.bad_words = [vec![1]].into(),
            |request| request.terms.stop_tokens = [2].into(),
            |request| (request.terms.priority, request.terms.cache_salt) = (i64::MIN, Some(Salt([7; 32]))),
        ];
        for change in changes {
            let mut next = requests[requests.len() - 1].clone();
            change(&mut next);
            requests.push(next);
        }
        assert_eq!(format!("{:?}", cross(&requests).0), format!("{requests:?}"));
    }

    #[test]
    fn each_prompt_gets_its_own_pictures_with_their_pixels() {
        let frames = |shade: u8| vec![[shade, 1, 255].into(), [3, 4, 5].into()];
        let showing = |shades: &[u8]| {
            let placed = |(position, &shade)| {
                let digest = Digest([shade; 32]);
                let picture = Picture { digest, width: 1, height: 1, tile: 1, frames: frames(shade) };
                Placed { position, picture: picture.into() }
            };
            let pictures = shades.iter().enumerate().map(placed).collect();
            Request { pictures, ..Request::plain([5, 6, 7], Params::default(), 1) }
        };
        let requests = [showing(&[1, 2]), showing(&[]), showing(&[3])];
        let (arrived, _) = cross(&requests);
        assert_eq!(format!("{arrived:?}"), format!("{requests:?}"));
        assert_eq!(arrived[2].pictures[0].picture.frames, frames(3));
    }

    #[test]
    fn what_prompts_share_travels_once_and_stays_shared() {
        let request = Request::plain([5], Params { bad_words: [vec![7; 9000]].into(), ..Params::default() }, 1);
        let (_, one) = cross(std::slice::from_ref(&request));
        let (arrived, three) = cross(&vec![Request { choices: 1000, ..request }; 3]);
        assert!(three < one + 200, "{one} and {three} bytes");
        assert!(Arc::ptr_eq(&arrived[0].params.bad_words, &arrived[2].params.bad_words));
    }
}
