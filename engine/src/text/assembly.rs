//! Builds the tokenizer that transformers builds from the same files.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{
    AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Result,
    Tokenizer,
};

use super::TokenizerFiles;
use super::class::Class;
use super::files::ADDED_TOKENS;
use super::special_tokens::added_token;
use crate::TokenId;

/// `tokenizer.json`, less its padding and truncation. A tokenizer saved after training may still have those, and they
/// would change every prompt.
#[derive(Deserialize)]
struct Saved<M> {
    model: M,
    #[serde(default)]
    added_tokens: Vec<Value>,
    post_processor: Option<PostProcessorWrapper>,
    #[serde(flatten)]
    stages: Stages,
}

#[derive(Deserialize)]
struct Stages {
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    decoder: Option<DecoderWrapper>,
}

type Numbered = BTreeMap<TokenId, AddedToken>;

pub(super) fn assemble(files: &TokenizerFiles) -> Result<Tokenizer> {
    let Saved { model, added_tokens, post_processor, stages } = parse(&files.json, files.class)?;
    let stages = match files.class {
        Some(class) => serde_json::from_str(&class.stages(&files.config).to_string())?,
        None => stages,
    };
    let mut tokenizer = Tokenizer::new(model);
    tokenizer.with_normalizer(stages.normalizer)?;
    tokenizer.with_pre_tokenizer(stages.pre_tokenizer);
    tokenizer.with_decoder(stages.decoder);
    tokenizer.with_post_processor(post_processor);
    tokenizer.set_encode_special_tokens(is_set(files, "split_special_tokens"));

    let numbered = |entry: &Value| Some((entry["id"].as_u64()?.try_into().ok()?, added_token(entry, false)?));
    let saved =
        added_tokens.iter().map(numbered).collect::<Option<_>>().ok_or("an added token lacks its id or text")?;
    add_tokens(&mut tokenizer, files, saved)?;
    // `tokenizer.json` has its own opening and closing tokens, whatever the config says.
    if !files.path.ends_with("tokenizer.json") {
        add_opening_and_closing(&mut tokenizer, files)?;
    }
    Ok(tokenizer)
}

fn parse(json: &str, class: Option<Class>) -> Result<Saved<ModelWrapper>> {
    // Read as byte pairs, a large vocabulary is not first copied into a JSON tree, as for a model of unknown kind.
    let Ok(Saved::<BPE> { mut model, added_tokens, post_processor, stages }) = serde_json::from_str(json) else {
        return Ok(serde_json::from_str(json)?);
    };
    // Dropping merges at random is for training.
    model.dropout = None;
    if let Some(class) = class {
        model.unk_token = None;
        model.byte_fallback = class == Class::Llama;
        model.ignore_merges = false;
    }
    Ok(Saved { model: model.into(), added_tokens, post_processor, stages })
}

fn is_set(files: &TokenizerFiles, flag: &str) -> bool {
    files.config.get(flag).is_some_and(|value| value == true)
}

/// Adds the tokens that are matched whole, before text is split. One that the vocabulary lacks takes the next free id,
/// whichever id its file gives it, and one that is added twice keeps its later flags.
fn add_tokens(tokenizer: &mut Tokenizer, files: &TokenizerFiles, saved: Numbered) -> Result<()> {
    let numbered = numbered_tokens(files, saved)?;
    let special = &files.special_tokens;
    let mut tokens: Vec<_> = numbered.iter().map(|(_, token)| token.clone()).collect();
    for token in &mut tokens {
        token.special |= special.named.iter().any(|named| named.content == token.content);
    }
    if files.class == Some(Class::Qwen2) {
        // This class adds every special token again, without flags.
        tokens.extend(special.all().map(|token| AddedToken::from(token.content.as_str(), true)));
    } else {
        let known: HashSet<_> = numbered.iter().map(|(_, token)| &token.content).collect();
        tokens.extend(special.all().filter(|token| !known.contains(&token.content)).cloned());
    }
    tokenizer.add_tokens(tokens)?;

    let mut moved = numbered.iter().filter_map(|(id, token)| {
        let given = tokenizer.token_to_id(&token.content).filter(|given| given != id)?;
        Some((&token.content, id, given))
    });
    if let Some((text, id, given)) = moved.next() {
        tracing::warn!("the tokenizer's files number {text:.80?} {id}, but its id is {given}, as in transformers");
    }
    Ok(())
}

/// The added tokens that some file gives an id, in the order in which they are added.
fn numbered_tokens(files: &TokenizerFiles, saved: Numbered) -> Result<Vec<(TokenId, AddedToken)>> {
    let mut listed = Numbered::new();
    match files.config.get(ADDED_TOKENS) {
        Some(configured) => {
            for (id, entry) in configured.as_object().into_iter().flatten() {
                let numbered = id.parse().ok().zip(added_token(entry, false));
                let malformed =
                    || format!("the entry \"{id}\" of `{ADDED_TOKENS}` in tokenizer_config.json is no token");
                listed.extend([numbered.ok_or_else(malformed)?]);
            }
        }
        None => {
            let special: HashSet<_> = files.special_tokens.all().map(|token| &token.content).collect();
            for (text, &id) in &files.added_ids {
                listed.insert(id, AddedToken::from(text.as_str(), special.contains(text)));
            }
            listed.extend(saved.clone());
        }
    }
    if files.class.is_none() {
        return Ok(saved.into_iter().chain(listed).collect());
    }
    // A class starts from the bare vocabulary, so the config can rename a token. transformers would also forget the
    // tokens that only `tokenizer.json` has, and the model could then no longer write them.
    let mut merged = saved;
    merged.extend(listed);
    Ok(merged.into_iter().collect())
}

/// Does what `add_bos_token` and `add_eos_token` ask for.
fn add_opening_and_closing(tokenizer: &mut Tokenizer, files: &TokenizerFiles) -> Result<()> {
    let wanted = |name: &'static str| {
        let text = files.config.get(name)?.as_str().filter(|_| is_set(files, &format!("add_{name}")))?;
        Some((name, tokenizer.token_to_id(text)?))
    };
    let ends = [wanted("bos_token"), wanted("eos_token")];
    let [opening, closing] = ends.map(|end| end.map_or("", |(name, _)| name));
    let template = format!("{opening} $A {closing}");
    let tokens: Vec<_> = ends.into_iter().flatten().collect();
    let processor = TemplateProcessing::builder().try_single(template.trim())?.special_tokens(tokens).build()?;
    tokenizer.with_post_processor(Some(processor));
    Ok(())
}
