// A host that loads each library that it is given, calls it, and closes it. It then waits for its input to end.
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>

static void (*three_calls)(uint32_t);

static void* call(void* copy) {
    three_calls((uintptr_t)copy);
    return 0;
}

int main(int count, char** arguments) {
    for (uintptr_t copy = 1; copy < count; ++copy) {
        void* library = dlopen(arguments[copy], RTLD_NOW);
        if (!library) return fputs(dlerror(), stderr), 2;
        three_calls = dlsym(library, "three_calls");

        // A live thread with thread-locals of the library would keep it loaded.
        pthread_t thread;
        pthread_create(&thread, 0, call, (void*)copy);
        pthread_join(thread, 0);
        dlclose(library);
    }
    puts("ready");
    fflush(stdout);
    getchar();
    return 0;
}
