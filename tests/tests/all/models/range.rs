//! Keys and values beyond the range of 16 bits give the right answer, and those beyond 32 fail their own request.

use jumar::{CacheType, DeviceKind, Engine, LoadOptions, Request, Result, Settings, TokenId};
use jumar_tests::emulator::{self, SOCS};
use jumar_tests::fixtures::{self, Expected};
use tempfile::TempDir;

use super::served::scores;
use super::tensors::{edit_numbers, edit_tensors};

/// The fixture without a norm of Q and K, which has biases.
const LLAMA: &str = "forms/llama-biases-linear-rope";

/// The same model, with the tensors of `module` multiplied by `2^exponent`, and those of `partner` divided by it.
fn unbalanced(fixture: &str, module: &str, partner: &str, exponent: i32) -> TempDir {
    let folder = fixtures::copy(fixture);
    edit_tensors(folder.path(), |tensors| {
        for (name, tensor) in tensors {
            for (part, exponent) in [(module, exponent), (partner, -exponent)] {
                if name.contains(part) {
                    edit_numbers(tensor, |numbers| {
                        for x in numbers {
                            *x *= 2f32.powi(exponent);
                        }
                    });
                }
            }
        }
    });
    folder
}

fn on_the_cpu() -> Settings {
    let mut settings = Settings::default();
    settings.device.kind = DeviceKind::Cpu;
    settings.device.threads = Some(2);
    settings.cache.block_size = Some(16);
    settings.cache.blocks = Some(32);
    settings
}

fn start(folder: &TempDir, settings: Settings, quantization: Option<&str>) -> Engine {
    let mut load = LoadOptions::default();
    load.quantization = quantization.map(Into::into);
    Engine::builder(folder.path()).settings(settings).load_options(load).build().unwrap()
}

#[test]
fn a_checkpoint_with_huge_or_tiny_keys_or_values_gives_the_numbers_of_transformers() {
    for (fixture, module, partner) in [
        ("qwen3", "v_proj", "o_proj.weight"),
        ("qwen3", "k_norm", "q_norm"),
        (LLAMA, "v_proj", "o_proj.weight"),
        (LLAMA, "k_proj", "q_proj"),
        ("hybrid/qwen3.5-text-yarn-odd", "v_proj", "o_proj.weight"),
    ] {
        let expected = Expected::of(fixture);
        for exponent in [20, -24] {
            let folder = unbalanced(fixture, module, partner, exponent);
            let found = scores(folder.path(), &on_the_cpu(), None, &expected.prompt);
            expected.assert_matches(&found, &format!("{module} times 2^{exponent}"));
        }
    }
}

#[test]
fn it_does_so_when_it_is_sharded_and_quantised() {
    let expected = Expected::of("qwen3");
    let mut settings = on_the_cpu();
    settings.parallel.tensor_parallel = 2;
    let folder = unbalanced("qwen3", "v_proj", "o_proj", 20);
    let errors = expected.errors(&scores(folder.path(), &settings, Some("w8a8"), &expected.prompt));
    assert!(errors.median < 0.15, "{errors:?}");
}

#[test]
fn it_does_so_on_the_npu_that_has_only_float16() {
    emulator::isolated(&[("SOC", SOCS[3])], || {
        let expected = Expected::of("qwen3");
        let folder = unbalanced("qwen3", "v_proj", "o_proj", 20);
        expected.assert_matches(&scores(folder.path(), &emulator::settings(), None, &expected.prompt), SOCS[3]);
    });
}

/// The token whose first value or key overflows in a model from [`overflowing`].
const LOUD: TokenId = 77;

/// A model in which only [`LOUD`] has a number in the first column of its embedding, and one row of the first layer's
/// `projection` multiplies that column by `factor`.
fn overflowing(fixture: &str, projection: &str, factor: f32) -> TempDir {
    let folder = fixtures::copy(fixture);
    edit_tensors(folder.path(), |tensors| {
        let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
        let width = table.shape[1];
        edit_numbers(table, |numbers| {
            for x in numbers.iter_mut().step_by(width) {
                *x = 0.0;
            }
            numbers[LOUD as usize * width] = 1.0;
        });
        let matrix = tensors.get_mut(&format!("model.layers.0.self_attn.{projection}.weight")).unwrap();
        edit_numbers(matrix, |numbers| numbers[width] = factor);
    });
    folder
}

/// The likeliest token after `prompt`, and its log-probability.
fn next(engine: &Engine, prompt: &[TokenId]) -> Result<(TokenId, f32)> {
    let request = Request::new(prompt.to_vec()).temperature(0.0).max_tokens(1).logprobs(0);
    let token = engine.generate(request)?.wait()?.choices.remove(0).tokens.remove(0);
    Ok((token.id, token.logprobs.unwrap().logprob))
}

#[test]
fn a_token_beyond_16_bits_gives_the_same_answer_in_every_type_of_cache() {
    let folder = overflowing("qwen3", "v_proj", 2f32.powi(30));
    let answer = |cache_type| {
        let mut settings = on_the_cpu();
        settings.cache.dtype = cache_type;
        next(&start(&folder, settings, None), &[1, 2, LOUD, 3]).unwrap()
    };
    let (token, logprob) = answer(CacheType::Float16);
    for (found, found_logprob) in [CacheType::Int16, CacheType::Int8].map(answer) {
        assert!(found == token && (found_logprob - logprob).abs() < 0.02, "{found_logprob} for {logprob}");
    }
}

#[test]
fn a_token_that_overflows_32_bits_fails_the_requests_that_hold_it_and_no_others() {
    for (fixture, projection, quantization) in [
        ("qwen3", "v_proj", None),
        ("qwen3-moe", "v_proj", None),
        (LLAMA, "k_proj", None),
        ("qwen3", "v_proj", Some("w8a8")),
    ] {
        let folder = overflowing(fixture, projection, 2f32.powi(127));
        let quiet: Vec<TokenId> = (1..=70).collect();
        let wanted = next(&start(&folder, on_the_cpu(), quantization), &quiet).unwrap();

        // The first chunk holds the loud token and needs no logits, so its blocks enter the prefix cache.
        let mut settings = on_the_cpu();
        settings.scheduling.max_step_tokens = Some(48);
        let engine = start(&folder, settings, quantization);
        let mut loud = quiet.clone();
        loud[33] = LOUD;
        for _ in 0..2 {
            let error = next(&engine, &loud).unwrap_err().to_string();
            assert!(error.contains("NaN"), "{fixture}: {error}");
        }
        assert_eq!(next(&engine, &quiet).unwrap(), wanted, "{fixture}");
        assert!(engine.stats()[0].prefix_hits > 0 && engine.health().is_ok());
    }
}
