use std::cell::Cell;

use tokenspeed_kernel::*;

macro_rules! op {
    (impl<$($lifetime:lifetime),*> for $type:ty) => {
        impl<$($lifetime),*> Op<'a> for $type {
            const FAMILY: &'static str = "test";
            const MODE: &'static str = "keep";
            const KEYS: &'static [Key] = &[];
            const DTYPES: &'static [DType] = &[];
            fn describe(&self) -> Problem { todo!() }
            fn operands(_: &Problem) -> Result<Vec<OperandSpec>> { todo!() }
            fn bind(_: Bindings<'a>) -> Result<Self> { todo!() }
            fn reference(_: &Device, _: &Operands) -> Result<Vec<Expected>> { todo!() }
            fn flops(_: &Problem) -> Result<f64> { todo!() }
            fn shapes(_: Purpose, _: DType, _: &DeviceInfo) -> Vec<Shape> { todo!() }
        }
    };
}

struct Invariant<'a>(&'a Cell<Option<&'a Device>>);
op!(impl<'a> for Invariant<'a>);

#[kernel(family = "test", mode = "keep")]
fn keeps_the_device<'a>(device: &'a Device, op: Invariant<'a>) {
    op.0.set(Some(device));
}

struct Contravariant<'a>(fn(&'a Device));
op!(impl<'a> for Contravariant<'a>);

#[kernel(family = "test", mode = "keep")]
fn passes_the_device_on<'a>(device: &'a Device, op: Contravariant<'a>) {
    op.0(device);
}

struct Unrelated<'b>(&'b str);
op!(impl<'a, 'b> for Unrelated<'b>);

#[kernel(family = "test", mode = "keep")]
fn takes_it_for_static(_: &Device, op: Unrelated<'static>) {
    std::thread::spawn(move || println!("{}", op.0));
}

struct Two<'a, 'b>(&'a str, &'b str);
op!(impl<'a, 'b> for Two<'a, 'b>);

#[kernel(family = "test", mode = "keep")]
fn has_two(_: &Device, _: Two<'_, '_>) {}

fn main() {}
