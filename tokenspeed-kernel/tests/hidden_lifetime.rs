//! An alias can hide a lifetime from `#[kernel]`. The registry then refuses the kernel.

use tokenspeed_kernel::*;

struct Text<'b>(&'b str);

impl<'a> Op<'a> for Text<'_> {
    const FAMILY: &'static str = "test";
    const MODE: &'static str = "keep";
    const KEYS: &'static [Key] = &[];
    const DTYPES: &'static [DType] = &[DType::F32];

    fn describe(&self) -> Problem {
        Problem::new(DType::F32, shape!())
    }
    fn operands(_: &Problem) -> Result<Vec<OperandSpec>> {
        Ok(Vec::new())
    }
    fn bind(_: Bindings<'a>) -> Result<Self> {
        Ok(Self(""))
    }
    fn reference(_: &Device, _: &Operands) -> Result<Vec<Expected>> {
        Ok(Vec::new())
    }
    fn flops(_: &Problem) -> Result<f64> {
        Ok(0.0)
    }
    fn shapes(_: Purpose, _: DType, _: &DeviceInfo) -> Vec<Shape> {
        Vec::new()
    }
}

type Forever = Text<'static>;

#[kernel(family = "test", mode = "keep")]
fn keeps_the_text(_: &Device, op: Forever) {
    std::thread::spawn(move || println!("{}", op.0));
}

#[test]
fn the_kernel_cannot_be_reached() {
    let error = registry().unwrap_err().to_string();
    assert!(
        error.starts_with("keeps_the_text at ") && error.contains("must leave open"),
        "{error}"
    );
}
