//! A right kernel that disturbs its process first, in the way that `FIXTURE_HABIT` names.

use std::{io::Write, process::Command, time::Duration};

use tokenspeed_kernel::{Device, Error, Result, kernel, ops::gemm::Mm, registry};

#[kernel(family = "gemm", mode = "mm", device = "cpu")]
fn unruly_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    let habit = std::env::var("FIXTURE_HABIT").map_err(|_| Error::unsupported("not armed"))?;
    match habit.as_str() {
        "prints" => print_in_every_way(),
        "prints_until_told" => {
            while !std::path::Path::new("stop").exists() {
                eprintln!("waiting");
                std::thread::sleep(Duration::from_millis(10));
            }
            print_in_every_way();
        }
        "changes_folder" => {
            std::env::set_current_dir(std::env::temp_dir().join("elsewhere")).unwrap()
        }
        "child_reads_stdin" => assert!(Command::new("cat").status().unwrap().success()),
        "leaves_child" => start_child(),
        "hangs_with_child" => {
            start_child();
            sleep_for_ever();
        }
        "crashes_with_child" => {
            start_child();
            std::process::abort();
        }
        unknown => panic!("no habit {unknown}"),
    }
    registry()?.kernel("cpu_packed_mm")?.run(device, op)
}

fn print_in_every_way() {
    println!("a line");
    eprintln!("a line on stderr");
    print!("half a line");
    // SAFETY: the format takes no arguments.
    unsafe { libc::printf(c"half a line from C".as_ptr()) };
}

/// Adds the child's id to the file `children`. With no `exec`, it keeps every descriptor.
fn start_child() {
    // SAFETY: the child only sleeps.
    let child = unsafe { libc::fork() };
    if child == 0 {
        sleep_for_ever();
    }
    let mut options = std::fs::File::options();
    let mut children = options.create(true).append(true).open("children").unwrap();
    children.write_all(format!("{child}\n").as_bytes()).unwrap();
}

/// Long enough for any test, and no longer, in case the test fails.
fn sleep_for_ever() -> ! {
    std::thread::sleep(Duration::from_secs(300));
    std::process::abort()
}
