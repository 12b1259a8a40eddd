import js from "@eslint/js";
import jsdoc from "eslint-plugin-jsdoc";
import globals from "globals";

export default [
  js.configs.recommended,
  {
    languageOptions: { globals: globals.node },
    plugins: { jsdoc },
    rules: {
      eqeqeq: "error",
      "no-var": "error",
      "prefer-const": "error",
      // Every named function states its parameters' types. A callback's types are inferred.
      "jsdoc/require-jsdoc": [
        "error",
        { require: { MethodDefinition: true }, contexts: ["VariableDeclarator > :function[params.length>0]"] },
      ],
      "jsdoc/check-param-names": ["error", { checkDestructured: false }],
      "jsdoc/require-param": ["error", { checkDestructured: false }],
      "jsdoc/require-param-type": "error",
      // The return type of a short arrow function is inferred.
      "jsdoc/require-returns": ["error", { contexts: ["FunctionDeclaration", "FunctionExpression"] }],
      "jsdoc/require-returns-type": "error",
      "jsdoc/valid-types": "error",
    },
  },
  { files: ["crates/sentinel-admin/src/assets/**"], languageOptions: { globals: globals.browser } },
];
