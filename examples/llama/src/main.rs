//! Continues a prompt. The continuation goes to stdout, and the speed to stderr.

use std::{
    io::{ErrorKind, Write},
    path::PathBuf,
    process::ExitCode,
    time::Instant,
};

use anyhow::{Result, ensure};
use clap::Parser;
use llama::{Decoder, Generator, Model, Sampling, Source, Weights};
use tokenspeed_kernel::{
    DType, Device, DeviceId, Error, ProfilingState, ShapeCapture, bootstrap_profiling_from_env,
    megakernel::mega_kernel_profile, ops::step::Schedule, output::write_whole,
};

/// A GPU takes this many steps before the host looks for the end of the text.
const STEPS_PER_WAIT: usize = 16;

#[derive(Parser)]
#[command(bin_name = "cargo xtask llama")]
struct Args {
    /// A Hugging Face model's name, or a folder with its files
    #[arg(
        long,
        required_unless_present = "random_weights",
        conflicts_with = "random_weights"
    )]
    model: Option<String>,
    /// Random weights in the geometry llama-3.2-1b, qwen3-30b-a3b, tiny or tiny-moe. The prompt's bytes are then its tokens
    #[arg(long, value_name = "GEOMETRY")]
    random_weights: Option<String>,
    /// The text to continue, as it is: no chat template is added
    #[arg(long, default_value = "Once upon a time", allow_hyphen_values = true)]
    prompt: String,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = 64)]
    max_tokens: usize,
    /// cpu, cuda or cuda:N [default: the GPU if there is one]
    #[arg(long)]
    device: Option<DeviceId>,
    /// bf16 or fp16, or on the CPU fp32
    #[arg(long, default_value = "bf16")]
    dtype: DType,
    /// Print the tokens' numbers instead of text, as with random weights
    #[arg(long)]
    token_ids: bool,
    /// Write the logits that chose each token to this file, as JSON
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
    /// How a decode step runs [default: persistent where it can, but ops in a profile or a capture]
    #[arg(long)]
    step: Option<StepKind>,
    /// Write the tasks and waits inside one more persistent step to this file
    #[arg(long, value_name = "FILE", conflicts_with = "step")]
    cycle_trace: Option<PathBuf>,
    #[command(flatten)]
    sampling: Option<SamplingArgs>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum StepKind {
    /// One launch
    Persistent,
    /// A graph of one fused kernel for each task
    Fused,
    /// One op at a time, in a graph on a GPU
    Ops,
}

fn choose_schedule(args: &Args, generator: &mut Generator<'_>) -> tokenspeed_kernel::Result<()> {
    let traced = args.cycle_trace.as_ref().map(|_| StepKind::Persistent);
    // Only ops have shapes to record.
    let is_recorded = ProfilingState::get().active() || ShapeCapture::get().enabled();
    match args.step.or(traced) {
        Some(StepKind::Persistent) => generator.set_schedule(Schedule::Persistent),
        Some(StepKind::Fused) => generator.set_schedule(Schedule::Fused),
        Some(StepKind::Ops) => Ok(()),
        None if is_recorded => Ok(()),
        None => match generator.set_schedule(Schedule::Persistent) {
            Err(Error::Unsupported(_)) => Ok(()),
            result => result,
        },
    }
}

fn trace_a_step(generator: &mut Generator<'_>, path: PathBuf) -> Result<()> {
    let profiler = mega_kernel_profile()
        .on_trace_ready(move |trace| trace.export_chrome_trace(&path))
        .start()?;
    generator.generate(1)?;
    profiler.finish()?;
    Ok(())
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (with none of these, the best token is taken)")]
struct SamplingArgs {
    /// What the logits are divided by [default: 1]
    #[arg(long, value_name = "T", value_parser = |text: &str| number_up_to(text, f32::MAX))]
    temperature: Option<f32>,
    /// Draw only from so many of the best tokens
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Draw only from the best tokens that have this probability together
    #[arg(long, value_name = "P", value_parser = |text: &str| number_up_to(text, 1.0))]
    top_p: Option<f32>,
    /// Draw only from tokens that are at least this likely beside the best
    #[arg(long, value_name = "P", value_parser = |text: &str| number_up_to(text, 1.0))]
    min_p: Option<f32>,
    /// The same seed gives the same text [default: 0]
    #[arg(long)]
    seed: Option<u64>,
}

fn number_up_to(text: &str, most: f32) -> Result<f32> {
    let number: f32 = text.parse()?;
    ensure!(
        number.is_finite() && number >= 0.0,
        "it must be finite and not negative"
    );
    ensure!(number <= most, "it must be at most {most}");
    Ok(number)
}

/// Turns the prompt's tokens and the continuation's into the continuation's text.
type Printer = Box<dyn Fn(&[i32], &[i32]) -> Result<String> + Send>;

fn print_ids(_: &[i32], tokens: &[i32]) -> Result<String> {
    Ok(Vec::from_iter(tokens.iter().map(i32::to_string)).join(" "))
}

struct Opened {
    model: Model,
    source: Source,
    prompt: Vec<i32>,
    printer: Printer,
}

#[cfg(feature = "text")]
fn open(name: &str, prompt: &str) -> Result<Opened> {
    use anyhow::anyhow;
    use llama::hub;
    let model = Model::read(&hub::file(name, "config.json")?)?;
    let path = hub::file(name, "tokenizer.json")?;
    let tokenizer = tokenizers::Tokenizer::from_file(&path)
        .map_err(|error| anyhow!("{}: {error}", path.display()))?;
    let encoded = tokenizer
        .encode(prompt, true)
        .map_err(|error| anyhow!(error))?;
    let printer = move |prompt: &[i32], tokens: &[i32]| {
        let decode = |tokens: &[i32]| {
            tokenizer
                .decode(&Vec::from_iter(tokens.iter().map(|&id| id as u32)), true)
                .map_err(|error| anyhow!(error))
        };
        // Some tokenizers drop the first space of a text, so the prompt is decoded too.
        let whole = decode(&[prompt, tokens].concat())?;
        whole
            .strip_prefix(&decode(prompt)?)
            .map_or_else(|| decode(tokens), |rest| Ok(rest.into()))
    };
    Ok(Opened {
        model,
        source: Source::read(hub::weight_files(name)?)?,
        prompt: encoded.get_ids().iter().map(|&id| id as i32).collect(),
        printer: Box::new(printer),
    })
}

#[cfg(not(feature = "text"))]
fn open(_: &str, _: &str) -> Result<Opened> {
    anyhow::bail!("--model needs the feature `text`, which `cargo xtask llama` turns on")
}

fn open_random(geometry: &str, prompt: &str) -> Result<Opened> {
    Ok(Opened {
        model: Model::named(geometry)?,
        source: Source::Random,
        prompt: prompt.bytes().map(i32::from).collect(),
        printer: Box::new(print_ids),
    })
}

struct Generated {
    /// They may go on past the end of the text.
    tokens: Vec<i32>,
    /// For each of them, if they are asked for.
    logits: Vec<Vec<f32>>,
}

fn generate(
    args: &Args,
    device: &Device,
    generator: &mut Generator<'_>,
    is_end: impl Fn(&i32) -> bool,
) -> Result<Generated> {
    let waits_seldom = device.id().is_cuda() && args.logits.is_none();
    let steps_per_wait = if waits_seldom { STEPS_PER_WAIT } else { 1 };
    let mut tokens = vec![generator.chosen()?];
    let mut logits = Vec::new();
    loop {
        if args.logits.is_some() {
            logits.push(generator.logits()?);
        }
        if tokens.len() == args.max_tokens || tokens.iter().any(&is_end) {
            return Ok(Generated { tokens, logits });
        }
        tokens.extend(generator.generate(steps_per_wait.min(args.max_tokens - tokens.len()))?);
    }
}

fn run(args: &Args) -> Result<()> {
    ensure!(
        !args.prompt.is_empty() && args.max_tokens > 0,
        "--prompt must not be empty, nor --max-tokens 0"
    );
    let device = Device::open(args.device.unwrap_or_else(DeviceId::auto))?;
    let dtypes =
        &[DType::BF16, DType::F16, DType::F32][..if device.id().is_cuda() { 2 } else { 3 }];
    ensure!(
        dtypes.contains(&args.dtype),
        "the model does not run in {} on {}",
        args.dtype,
        device.id()
    );
    let Opened {
        model,
        source,
        prompt,
        mut printer,
    } = match (&args.model, &args.random_weights) {
        (Some(name), _) => open(name, &args.prompt)?,
        (_, geometry) => open_random(geometry.as_deref().unwrap_or_default(), &args.prompt)?,
    };
    if args.token_ids {
        printer = Box::new(print_ids);
    }
    let eos = model.config.eos_tokens.clone();
    let weights = Weights::load_model(model, &source, &device, args.dtype)?;
    drop(source);

    // Overlapping kernels would each show their wait for the previous one in a profile.
    bootstrap_profiling_from_env();
    let device = device.with_overlap(!ProfilingState::get().active());
    let capacity = prompt.len().saturating_add(args.max_tokens);
    let mut decoder = Decoder::new(&device, &weights, capacity)?;
    if let Some(sampling) = &args.sampling {
        decoder = decoder.with_sampling(Sampling {
            seed: sampling.seed.unwrap_or(0).cast_signed(),
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
        })?;
    }
    let mut generator = decoder.prefill(&prompt)?;
    choose_schedule(args, &mut generator)?;
    device.synchronize()?;

    let is_end = |token: &i32| eos.contains(token) || *token < 0;
    let start = Instant::now();
    let Generated { tokens, logits } = generate(args, &device, &mut generator, is_end)?;
    let seconds = start.elapsed().as_secs_f64();
    if let Some(path) = &args.cycle_trace {
        trace_a_step(&mut generator, path.clone())?;
    }
    if let Some(path) = &args.logits {
        write_whole(path, |file| Ok(serde_json::to_writer(file, &logits)?))?;
    }

    let (text, rest) = tokens.split_at(tokens.iter().position(is_end).unwrap_or(tokens.len()));
    ensure!(
        rest.first() != Some(&-1),
        "every logit is NaN after {} tokens in {}",
        text.len(),
        args.dtype
    );
    let steps = tokens.len() - 1;
    match writeln!(std::io::stdout(), "{}", printer(&prompt, text)?) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => return Err(error.into()),
        _ => eprintln!(
            "{steps} decode steps on {}: {:.1} tokens/s",
            device.info().name,
            steps as f64 / seconds
        ),
    }
    Ok(())
}

/// The library's errors name their own cause, which is not repeated.
fn with_causes(error: &anyhow::Error) -> String {
    let mut messages = Vec::from_iter(error.chain().map(ToString::to_string));
    messages.dedup_by(|cause, message| message.ends_with(cause.as_str()));
    messages.join(": ")
}

fn main() -> ExitCode {
    let args = Args::parse();
    // Inside the pool, a CPU kernel starts its share at once instead of waking a thread and sleeping.
    rayon::scope(|_| run(&args)).map_or_else(
        |error| {
            eprintln!("error: {}", with_causes(&error));
            ExitCode::from(2)
        },
        |()| ExitCode::SUCCESS,
    )
}
