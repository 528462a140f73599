//! Starts an engine. The tokenizer is parsed on a thread of its own while the weights load.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use jumar_models::{Location, Model};

use crate::adapters::Adapters;
use crate::grammar::Grammars;
use crate::load::{name_of, with_drafts};
use crate::pictures::{Supply, Viewer};
use crate::prepare::{Defaults, Pooler, Preparer};
use crate::runtime::{ClusterText, Runtime, cluster, leave_idle_cluster, transfer};
use crate::text::{ChatTemplates, TokenizerFiles, return_free_memory};
use crate::{
    Engine, EngineBuilder, EngineInfo, Error, Limits, Result, Task, TokenId, Tokenizer, combinations, rescale,
};

/// What has to wait for the tokenizer.
#[derive(Clone)]
struct Text {
    tokenizer: Arc<Tokenizer>,
    grammars: Arc<Grammars>,
    end_tokens: Vec<TokenId>,
}

pub(crate) fn start(mut builder: EngineBuilder) -> Result<Engine> {
    builder.settings.transfer.iter().try_for_each(transfer::check)?;
    let model = open(&mut builder)?;
    let EngineBuilder { load, settings, limits, .. } = &builder;
    combinations::check(&model, settings)?;
    let model = with_drafts(model, settings.scheduling.drafts.as_ref(), &load.for_model())?;
    let supply = Supply::for_model(&model, &builder)?;
    let defaults = Defaults::read(&model, &builder.generation_config, &builder.generation_overrides)?;
    let (files, templates) = read_text_files(&builder, &model)?;

    let text = Arc::new(OnceLock::new());
    let (runtime, adapters) = std::thread::scope(|scope| {
        let parse = || drop(text.set(Text::new(files, &model, limits)));
        let thread = std::thread::Builder::new().name("jumar-tokenizer".into()).spawn_scoped(scope, parse);
        thread.map_err(|error| Error::Startup(format!("no thread could be started: {error}")))?;
        let mut graph = model.graph();
        let weights = rescale::into_range(&graph, model.weights()?)?;
        let adapters = Adapters::start(&builder, &model, &mut graph, &*weights)?;
        Runtime::start(&graph, weights, model.context(), settings, Some(for_other_hosts(&text)))
            .map(|runtime| (runtime, adapters))
    })?;
    let Text { tokenizer, grammars, end_tokens } = text.wait().clone()?;

    let pooling = Pooler::of(&model, &tokenizer, builder.chat_template.is_some())?;
    let task = pooling.as_ref().map_or(Task::Generate, Pooler::task);

    let capacity = runtime.capacity();
    let viewer =
        supply.and_then(|supply| Viewer::new(supply, &model, &tokenizer, capacity.picture_room, limits.clone()));
    let info = EngineInfo {
        model: builder.model.display().to_string(),
        device: capacity.device.clone(),
        max_model_len: capacity.max_model_len,
        vocabulary: model.vocab_size(),
        task,
        embedding_width: (task == Task::Embed).then(|| model.hidden_size()),
        sees_pictures: viewer.is_ok(),
        block_size: capacity.block_size,
        blocks: capacity.blocks,
        replicas: capacity.replicas,
    };
    // Requests take consecutive seeds, so the runs of neighbouring engine seeds are set far apart.
    let seed = builder.seed.map_or_else(|| RandomState::new().hash_one(()), |seed| seed.rotate_left(32));
    let preparer = Preparer {
        info,
        limits: builder.limits,
        pooling,
        adapters,
        tokenizer,
        templates,
        viewer,
        grammars,
        defaults,
        end_tokens,
        reasoning_parser: builder.reasoning_parser,
        tool_parser: builder.tool_parser,
        next_seed: AtomicU64::new(seed),
    };
    Ok(Engine::new(runtime, preparer))
}

/// Opens the model, and settles and checks the host's cluster: before any download, unless the model decides on it.
fn open(builder: &mut EngineBuilder) -> Result<Model> {
    let parallel = &mut builder.settings.parallel;
    let serves_own = parallel.cluster.as_ref().is_some_and(|cluster| cluster.serves_own);
    if !serves_own {
        cluster::check(parallel)?;
    }
    let model = Model::open(name_of(&builder.model)?, &builder.load.for_model())?;
    if serves_own {
        leave_idle_cluster(&model.graph(), parallel)?;
        cluster::check(parallel)?;
    }
    Ok(model)
}

/// The runtime needs the tokenizer only among several hosts, so a lone host does not wait for it.
fn for_other_hosts(text: &Arc<OnceLock<Result<Text>>>) -> ClusterText {
    let for_fingerprint = text.clone();
    let for_grammars = text.clone();
    ClusterText {
        fingerprint: Box::new(move || {
            let Text { tokenizer, end_tokens, .. } = for_fingerprint.wait().clone()?;
            Ok(cluster::tokenizer_fingerprint(&tokenizer, &end_tokens))
        }),
        grammars: Arc::new(move |source: &str| for_grammars.wait().clone()?.grammars.rebuild(source)),
    }
}

fn read_text_files(builder: &EngineBuilder, model: &Model) -> Result<(TokenizerFiles, ChatTemplates)> {
    let load = &builder.load;
    let has_none = |folder: &Path| ["tokenizer.json", "vocab.json"].iter().all(|name| !folder.join(name).exists());
    let mut files = match (&load.tokenizer, model.location()) {
        (Some(_), _) => TokenizerFiles::read(&load.locate_tokenizer(&builder.model)?)?,
        (None, Location::Folder(folder)) if load.dummy_weights && has_none(folder) => TokenizerFiles::bytes_only(),
        (None, location) => TokenizerFiles::read(location)?,
    };
    if let Some(template) = &builder.chat_template {
        files.config.insert("chat_template".into(), template.as_str().into());
    }
    let templates = ChatTemplates::new(&files.config, builder.template_arguments.clone(), &builder.limits);
    match (templates.problem(), &builder.chat_template) {
        (Some(problem), Some(_)) => return Err(Error::Startup(format!("the chat template is unusable: {problem}"))),
        (Some(problem), None) if model.pooling().is_none() => {
            tracing::warn!("chats will be refused: {}", problem.escape_debug())
        }
        _ => {}
    }
    Ok((files, templates))
}

impl Text {
    fn new(files: TokenizerFiles, model: &Model, limits: &Limits) -> Result<Self> {
        let tokenizer = Arc::new(Tokenizer::new(files)?);
        return_free_memory();
        let own = tokenizer.end_token().filter(|&token| (token as usize) < model.vocab_size());
        let others = model.end_tokens().iter().copied().filter(|&token| Some(token) != own);
        let end_tokens: Vec<TokenId> = own.into_iter().chain(others).collect();
        let grammars = Grammars::new(tokenizer.clone(), model.vocab_size(), end_tokens.clone(), limits.clone());
        Ok(Self { tokenizer, grammars: Arc::new(grammars), end_tokens })
    }
}
