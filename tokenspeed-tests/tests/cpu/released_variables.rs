//! Released environment variables keep their effect.
//!
//! Those of profiles, captures, NVTX and selection are shown by the tests of these features.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::Path,
    process::Command,
    sync::mpsc,
};

use crate::{
    build_stand_in,
    support::{Finished, Sandbox, finish, program},
};

/// Runs `line` with no other variables than those that it sets. `~` stands for the sandbox.
fn run_isolated(sandbox: &Sandbox, line: &str) -> Finished {
    let folder = sandbox.path("").display().to_string();
    let mut command = sandbox.command(&line.replace("~/", &folder));

    let own: Vec<_> = command
        .get_envs()
        .map(|(name, _)| name.to_owned())
        .collect();
    for (inherited, _) in std::env::vars_os() {
        if !own.contains(&inherited) {
            command.env_remove(inherited);
        }
    }
    finish(&mut command)
}

fn install(library: &str, path: &Path) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::copy(library, path).unwrap();
}

#[test]
fn a_switch_takes_each_spelling() {
    let on = ["1", "true", "yes", "y", "on", "TRUE"].map(|value| (value, true));
    let off = ["0", "false", "no", "n", "off", ""].map(|value| (value, false));
    for (value, is_on) in on.into_iter().chain(off) {
        let sandbox = Sandbox::new();
        let line = format!("@CAPTURE_SHAPES={value} workload");
        let run = run_isolated(&sandbox, &line).expect(0);
        assert_eq!(sandbox.path("shapes.json").exists(), is_on, "{line}");
        assert_eq!(run.warnings(), 0, "{line}: {}", run.err);
    }
}

#[test]
fn each_launcher_gives_the_rank_the_size_and_the_local_rank() {
    let sandbox = Sandbox::new();
    let driver = build_stand_in(&sandbox, "cuda");
    for name in ["libcuda.so", "libcuda.so.1"] {
        install(&driver, &sandbox.path(name));
    }

    for launcher in [
        "RANK=2 WORLD_SIZE=4 LOCAL_RANK=1",
        "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1",
        "PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=1",
        "SLURM_PROCID=2 SLURM_NTASKS=4 SLURM_LOCALID=1",
    ] {
        // The stand-in has one GPU, so local rank 1 must share it.
        let bench = "fixture-bench spin --shapes len=1,ns=1 --device cuda --shard auto";
        run_isolated(&sandbox, &format!("LD_LIBRARY_PATH=~/ {launcher} {bench}"))
            .expect(0)
            .says("rank 2 sees 1 GPU(s)");
    }
}

#[test]
fn a_library_is_taken_from_the_file_or_the_toolkit_that_a_variable_names() {
    for (setting, file) in [
        ("@CUPTI_PATH=~/own/any.so", "own/any.so"),
        ("@CUPTI_PATH=~/own", "own/libcupti.so.12"),
        ("@NVRTC_PATH=~/own", "own/libnvrtc.so.12"),
        ("@CUBLASLT_PATH=~/own", "own/libcublasLt.so.12"),
        ("CUDA_HOME=~/kit", "kit/lib64/libnvrtc.so.12"),
        ("CUDA_PATH=~/kit", "kit/extras/CUPTI/lib64/libcupti.so.12"),
        ("ROCM_PATH=~/kit", "kit/lib/libnvrtc.so.12"),
    ] {
        let sandbox = Sandbox::new();
        let path = sandbox.path(file);
        install(&build_stand_in(&sandbox, "nvtx"), &path);
        run_isolated(&sandbox, &format!("{setting} plain-bench doctor"))
            .expect(0)
            .says(path.to_str().unwrap());
    }
}

#[test]
#[ignore = "needs a machine without ROCm, whose library would be found first"]
fn a_library_is_taken_from_the_wheels_of_the_python_that_a_variable_names() {
    const WHEEL: &str = "lib/python3.12/site-packages/nvidia/roctracer/lib/libroctracer64.so";
    const WORKLOAD: &str = "@PROFILE=1 @PROFILE_BACKEND=roctracer workload";

    for (setting, prefix) in [
        ("VIRTUAL_ENV=~/python", "python"),
        ("CONDA_PREFIX=~/python", "python"),
        ("PATH=~/python/bin", "python"),
        ("HOME=~/home", "home/.local"),
    ] {
        let sandbox = Sandbox::new();
        let path = sandbox.path(prefix).join(WHEEL);
        install(&build_stand_in(&sandbox, "nvtx"), &path);

        // It is another library's stand-in, so the warning names the file that was loaded.
        run_isolated(&sandbox, &format!("{setting} {WORKLOAD}"))
            .says(&format!("{} has no function", path.display()));
    }
}

#[test]
#[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
fn the_cache_lies_where_the_first_of_its_variables_says() {
    let nvrtc = std::env::var("TOKENSPEED_KERNEL_NVRTC_PATH").unwrap_or_default();
    for (settings, cache) in [
        ("@CACHE_DIR=~/own XDG_CACHE_HOME=~/xdg HOME=~/home", "own"),
        ("XDG_CACHE_HOME=~/xdg HOME=~/home", "xdg/tokenspeed"),
        ("HOME=~/home", "home/.cache/tokenspeed"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("k.cu", "extern \"C\" __global__ void k() {}");
        let line = format!("{settings} @NVRTC_PATH={nvrtc} workload compile k.cu");
        run_isolated(&sandbox, &line).expect(0);
        assert!(sandbox.path(cache).is_dir(), "{settings}");
    }
}

/// Starts a Hub that has no files. Returns its URL, and the head of each request in lower case.
fn start_empty_hub() -> (String, mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (sender, requests) = mpsc::channel();

    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            sender.send(head.join("\n").to_lowercase()).unwrap();
            write!(
                stream,
                "HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n"
            )
            .unwrap();
        }
    });
    (url, requests)
}

#[test]
#[ignore = "slow: builds the Llama example's downloads; `cargo xtask ci` runs it"]
fn the_llama_example_follows_the_variables_of_the_hub() {
    let target = program("").join("..");
    let mut build = Command::new(env!("CARGO"));
    build.args("build --package llama --bin llama --features text".split(' '));
    finish(build.env("CARGO_TARGET_DIR", &target)).expect(0);

    let sandbox = Sandbox::new();
    let (url, requests) = start_empty_hub();
    let ask_hub = |token: Option<&str>| {
        let mut llama = Command::new(target.join("debug/llama"));
        llama.args(["--model", "some/model", "--device", "cpu"]);
        llama.env_clear();
        llama.env("HOME", sandbox.path("home"));
        llama.env("HF_HOME", sandbox.path(""));
        llama.env("HF_ENDPOINT", &url);
        llama.envs(token.map(|token| ("HF_TOKEN", token)));
        // If HF_ENDPOINT were ignored, the request would still not leave this machine.
        llama.env("HTTPS_PROXY", &url);
        llama.env("NO_PROXY", "127.0.0.1");

        finish(&mut llama).says("has no config.json");
        requests.try_recv().unwrap()
    };

    sandbox.write("token", "from-file");
    let request = ask_hub(None);
    assert!(
        request.starts_with("get /some/model/resolve/main/config.json"),
        "{request}"
    );
    assert!(request.contains("bearer from-file"), "{request}");

    let request = ask_hub(Some("from-variable"));
    assert!(request.contains("bearer from-variable"), "{request}");
}
