"""The numbers that SPIR-V gives to what we emit. A test checks them against Khronos's grammar."""

from __future__ import annotations

OPCODES = {
    "Extension": 10, "ExtInstImport": 11, "ExtInst": 12, "MemoryModel": 14, "EntryPoint": 15,
    "ExecutionMode": 16, "Capability": 17, "TypeVoid": 19, "TypeBool": 20, "TypeInt": 21,
    "TypeFloat": 22, "TypeVector": 23, "TypeArray": 28, "TypeRuntimeArray": 29, "TypeStruct": 30,
    "TypePointer": 32, "TypeFunction": 33, "ConstantTrue": 41, "ConstantFalse": 42, "Constant": 43,
    "ConstantComposite": 44, "Function": 54, "FunctionEnd": 56, "Variable": 59, "Load": 61,
    "Store": 62, "AccessChain": 65, "Decorate": 71, "MemberDecorate": 72, "VectorShuffle": 79,
    "CompositeConstruct": 80, "CompositeExtract": 81, "CopyObject": 83, "ConvertFToU": 109,
    "ConvertFToS": 110, "ConvertSToF": 111, "ConvertUToF": 112, "UConvert": 113, "SConvert": 114,
    "FConvert": 115, "Bitcast": 124, "FNegate": 127, "IAdd": 128, "FAdd": 129, "ISub": 130,
    "FSub": 131, "IMul": 132, "FMul": 133, "UDiv": 134, "SDiv": 135, "FDiv": 136, "Any": 154,
    "LogicalNotEqual": 165, "LogicalOr": 166, "LogicalAnd": 167, "Select": 169, "IEqual": 170,
    "INotEqual": 171, "ULessThan": 176, "SLessThan": 177, "ULessThanEqual": 178,
    "SLessThanEqual": 179, "FOrdEqual": 180, "FUnordNotEqual": 183, "FOrdLessThan": 184,
    "FOrdLessThanEqual": 188, "ShiftRightLogical": 194, "ShiftRightArithmetic": 195,
    "ShiftLeftLogical": 196, "BitwiseOr": 197, "BitwiseXor": 198, "BitwiseAnd": 199,
    "ControlBarrier": 224, "AtomicLoad": 227, "AtomicStore": 228, "AtomicSMax": 238,
    "AtomicAnd": 240, "AtomicOr": 241, "Phi": 245, "LoopMerge": 246, "SelectionMerge": 247,
    "Label": 248, "Branch": 249, "BranchConditional": 250, "Return": 253,
    "GroupNonUniformElect": 333, "GroupNonUniformShuffle": 345, "GroupNonUniformIAdd": 349,
    "GroupNonUniformFAdd": 350,
    "GroupNonUniformIMul": 351, "GroupNonUniformFMul": 352, "GroupNonUniformSMax": 356,
    "GroupNonUniformUMax": 357, "SDot": 4450, "TypeCooperativeMatrixKHR": 4456,
    "CooperativeMatrixLoadKHR": 4457, "CooperativeMatrixStoreKHR": 4458,
    "CooperativeMatrixMulAddKHR": 4459,
}  # fmt: skip

ENUMERANTS = {
    "Capability": {
        "Shader": 1, "Float16": 9, "Float64": 10, "Int64": 11, "GroupNonUniform": 61,
        "GroupNonUniformArithmetic": 63, "GroupNonUniformShuffle": 65,
        "StorageBuffer16BitAccess": 4433, "StorageBuffer8BitAccess": 4448, "DenormPreserve": 4464,
        "SignedZeroInfNanPreserve": 4466, "RoundingModeRTE": 4467,
        "VulkanMemoryModel": 5345, "DotProductInput4x8BitPacked": 6018, "DotProduct": 6019,
        "CooperativeMatrixKHR": 6022,
    },
    "AddressingModel": {"Logical": 0},
    "MemoryModel": {"GLSL450": 1, "Vulkan": 3},
    "ExecutionModel": {"GLCompute": 5},
    "ExecutionMode": {
        "LocalSize": 17, "DenormPreserve": 4459, "SignedZeroInfNanPreserve": 4461,
        "RoundingModeRTE": 4462,
    },
    "StorageClass": {"Input": 1, "Uniform": 2, "Workgroup": 4, "Function": 7, "StorageBuffer": 12},
    "Decoration": {
        "Block": 2, "ArrayStride": 6, "BuiltIn": 11, "Restrict": 19, "Aliased": 20, "Coherent": 23,
        "NonWritable": 24, "Binding": 33, "DescriptorSet": 34, "Offset": 35, "NoContraction": 42,
    },
    "BuiltIn": {
        "NumWorkgroups": 24, "WorkgroupId": 26, "LocalInvocationIndex": 29, "NumSubgroups": 38,
        "SubgroupId": 40, "SubgroupLocalInvocationId": 41,
    },
    "FunctionControl": {"None": 0},
    "LoopControl": {"None": 0, "DontUnroll": 2},
    "SelectionControl": {"None": 0},
    "Scope": {"Device": 1, "Workgroup": 2, "Subgroup": 3, "QueueFamily": 5},
    "MemorySemantics": {"AcquireRelease": 8, "UniformMemory": 64, "WorkgroupMemory": 256},
    "MemoryAccess": {"MakePointerAvailable": 8, "MakePointerVisible": 16, "NonPrivatePointer": 32},
    "GroupOperation": {"Reduce": 0},
    "PackedVectorFormat": {"PackedVectorFormat4x8Bit": 0},
    "CooperativeMatrixLayout": {"RowMajorKHR": 0},
    "CooperativeMatrixUse": {"MatrixAKHR": 0, "MatrixBKHR": 1, "MatrixAccumulatorKHR": 2},
}  # fmt: skip

#: Of the extended instruction set GLSL.std.450.
GLSL = {"Sqrt": 31, "Fma": 50, "PackHalf2x16": 58, "UnpackHalf2x16": 62}
