//! Continues a prompt greedily. The continuation goes to stdout, and the speed to stderr.

use std::{
    io::{ErrorKind, Write},
    process::ExitCode,
    time::Instant,
};

use anyhow::{Result, ensure};
use clap::Parser;
use llama::{Config, Decoder, Source, Weights};
use tokenspeed_kernel::{DType, Device, DeviceId, ProfilingState, bootstrap_profiling_from_env};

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
    /// Random weights in the geometry llama-3.2-1b or tiny. The prompt's bytes are then its tokens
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
}

/// Turns the prompt's tokens and the continuation's into the continuation's text.
type Printer = Box<dyn Fn(&[i32], &[i32]) -> Result<String> + Send>;

fn print_ids(_: &[i32], tokens: &[i32]) -> Result<String> {
    Ok(Vec::from_iter(tokens.iter().map(i32::to_string)).join(" "))
}

#[cfg(feature = "text")]
fn open(model: &str, prompt: &str) -> Result<(Config, Source, Vec<i32>, Printer)> {
    use anyhow::anyhow;
    use llama::hub;
    let (config, path) = (
        Config::read(&hub::file(model, "config.json")?)?,
        hub::file(model, "tokenizer.json")?,
    );
    let tokenizer = tokenizers::Tokenizer::from_file(&path)
        .map_err(|error| anyhow!("{}: {error}", path.display()))?;
    let tokens = tokenizer
        .encode(prompt, true)
        .map_err(|error| anyhow!(error))?
        .get_ids()
        .iter()
        .map(|&id| id as i32)
        .collect();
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
    Ok((
        config,
        Source::read(hub::weight_files(model)?)?,
        tokens,
        Box::new(printer),
    ))
}

#[cfg(not(feature = "text"))]
fn open(_: &str, _: &str) -> Result<(Config, Source, Vec<i32>, Printer)> {
    anyhow::bail!("--model needs the feature `text`, which `cargo xtask llama` turns on")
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
    let (config, source, prompt, mut printer) = match (&args.model, &args.random_weights) {
        (Some(model), _) => open(model, &args.prompt)?,
        (_, name) => {
            let config = Config::named(name.as_deref().unwrap_or_default())?;
            (
                config,
                Source::Random,
                args.prompt.bytes().map(i32::from).collect(),
                Box::new(print_ids) as Printer,
            )
        }
    };
    if args.token_ids {
        printer = Box::new(print_ids);
    }
    let (eos, weights) = (
        config.eos_tokens.clone(),
        Weights::load(config, &source, &device, args.dtype)?,
    );
    drop(source);

    // Overlapping kernels would each show their wait for the previous one in a profile.
    bootstrap_profiling_from_env();
    let device = device.with_overlap(!ProfilingState::get().active());
    let mut generator = Decoder::new(
        &device,
        &weights,
        prompt.len().saturating_add(args.max_tokens),
    )?
    .prefill(&prompt)?;
    let (mut tokens, start) = (vec![generator.chosen()?], Instant::now());
    let end_of = |tokens: &[i32]| {
        tokens
            .iter()
            .position(|token| eos.contains(token) || *token < 0)
    };
    while tokens.len() < args.max_tokens && end_of(&tokens).is_none() {
        let steps = if device.id().is_cuda() {
            STEPS_PER_WAIT
        } else {
            1
        };
        tokens.extend(generator.generate(steps.min(args.max_tokens - tokens.len()))?);
    }
    let (steps, seconds) = (tokens.len() - 1, start.elapsed().as_secs_f64());
    let (text, rest) = tokens.split_at(end_of(&tokens).unwrap_or(tokens.len()));
    ensure!(
        rest.first() != Some(&-1),
        "every logit is NaN after {} tokens in {}",
        text.len(),
        args.dtype
    );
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

fn main() -> ExitCode {
    let args = Args::parse();
    // Inside the pool, a CPU kernel starts its share at once instead of waking a thread and sleeping.
    rayon::scope(|_| run(&args)).map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        },
        |()| ExitCode::SUCCESS,
    )
}
