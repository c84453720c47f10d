nanobind_add_module(_drafting NOMINSIZE NOSTRIP
  module.cpp evidence.cpp head.cpp ngrams.cpp noise.cpp perceptron.cpp predictions.cpp request.cpp tree.cpp)
target_compile_options(_drafting PRIVATE ${STRICT_ARITHMETIC})
install(TARGETS _drafting LIBRARY DESTINATION leadout/kernels)
