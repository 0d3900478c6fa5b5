/* onnxruntime loads custom ops through one exported symbol. registration.py supplies its body. */
void *(*opwright_register_hook)(void *options, const void *api_base);

void *RegisterCustomOps(void *options, const void *api_base) {
    return opwright_register_hook(options, api_base);
}
